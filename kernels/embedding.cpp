// A batch touches few rows of a large embedding. Its gradient's other rows can stay pages that the system has promised
// to be zero, and that take no memory while they are only read.

#include <sys/mman.h>

#include <cstdlib>
#include <memory>

#include <ATen/ops/embedding_dense_backward_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>

#include <lockstep/kernels/replacements.h>

namespace lockstep::detail {
namespace {

/// From this size on, glibc maps new pages for each allocation anyway.
constexpr int64_t kLeastMappedElements = (int64_t{32} << 20U) / sizeof(float);

/// Maps the system's page of zeroes at all those places at once, which reading would do by a fault for each.
void prepare_to_read(void* start, size_t bytes) {
  constexpr int kPopulateRead = 22;  // Older headers lack MADV_POPULATE_READ, and kernels before 5.14 refuse it.
  constexpr size_t kPage = 4096;
  std::align(kPage, kPage, start, bytes);
  madvise(start, bytes / kPage * kPage, kPopulateRead);
}

at::Tensor embedding_backward_kernel(const at::Tensor& gradient, const at::Tensor& indices, int64_t rows,
                                     int64_t padding_row, bool scales_by_frequency) {
  const int64_t width = has_host_floats(gradient) && gradient.dim() > 0 ? gradient.size(-1) : 0;
  const bool suits = width > 0 && !scales_by_frequency && rows >= kLeastMappedElements / width &&
                     indices.scalar_type() == at::kLong && indices.numel() * width == gradient.numel() &&
                     indices.min().item<int64_t>() >= 0 && indices.max().item<int64_t>() < rows;
  void* const memory = suits ? std::calloc(rows, width * sizeof(float)) : nullptr;
  if (memory == nullptr) {
    return at::cpu::embedding_dense_backward(gradient, indices, rows, padding_row, scales_by_frequency);
  }
  at::Tensor result = at::from_blob(memory, {rows, width}, &std::free, gradient.options());
  const at::Tensor slopes = gradient.contiguous();
  const at::Tensor places = indices.contiguous();
  for (int64_t i = 0; i < places.numel(); ++i) {
    const int64_t row = places.const_data_ptr<int64_t>()[i];
    if (row == padding_row) continue;
    float* const sums = static_cast<float*>(memory) + row * width;
    std::transform(sums, sums + width, slopes.const_data_ptr<float>() + i * width, sums, std::plus());
  }
  prepare_to_read(memory, result.nbytes());
  ++replaced_calls;
  return result;
}

}  // namespace

void replace_embedding_backward(torch::Library& library) {
  library.impl("embedding_dense_backward", TORCH_FN(embedding_backward_kernel));
}

}  // namespace lockstep::detail
