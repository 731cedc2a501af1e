#include <lockstep/core/digest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/ops/view_as_real.h>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/core/random.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep {
namespace {

/// The whole tensor, or runs of neighbouring elements from its start to its end, which touch few pages of a file.
std::vector<at::Tensor> sampled_runs(const at::Tensor& tensor) {
  constexpr int64_t kRuns = 64;
  constexpr int64_t kRunLength = 4096;
  if (tensor.numel() <= kRuns * kRunLength) return {tensor};
  std::vector<at::Tensor> runs(kRuns, tensor);
  for (int64_t place = 0; place < kRuns; ++place) {
    for (at::Tensor& run = runs[place]; run.numel() > kRunLength;) {
      const int64_t rows = std::max<int64_t>(kRunLength / (run.numel() / run.size(0)), 1);
      run = run.narrow(0, (run.size(0) - rows) * place / (kRuns - 1), rows).squeeze(0);
    }
  }
  return runs;
}

template <class Number>
std::vector<Number> sampled_elements(const at::Tensor& tensor) {
  std::vector<Number> elements;
  for (const at::Tensor& run : sampled_runs(tensor)) {
    const at::Tensor plain = run.cpu().resolve_neg().to(c10::CppTypeToScalarType<Number>::value).contiguous();
    elements.insert(elements.end(), plain.const_data_ptr<Number>(), plain.const_data_ptr<Number>() + plain.numel());
  }
  return elements;
}

/// Rounding each number would often put one of so many on the other side of a step. So it rounds only their norm, and
/// a few sums of them with random signs, in which errors of rounding cancel.
void add_roughly(Digest& digest, std::span<const double> numbers) {
  constexpr double kLargest = 1e100;
  constexpr double kSteps = 256;
  std::array<double, 3> sums{};
  double squares = 0;
  for (int64_t place = 0; place < std::ssize(numbers); ++place) {
    const double number = numbers[place];
    if (!(std::abs(number) < kLargest)) {
      digest.add(place);
      continue;
    }
    squares += number * number;
    for (uint64_t signs = detail::derive_seed(0, place); double& sum : sums) {
      sum += (signs & 1U) != 0 ? number : -number;
      signs >>= 1U;
    }
  }
  if (squares == 0) return;
  const double norm = std::sqrt(squares);
  digest.add(std::lround(kSteps * std::log(norm)));
  for (const double sum : sums) digest.add(std::lround(kSteps * sum / norm));
}

}  // namespace

Digest& Digest::add(int64_t number) {
  hash_ = detail::derive_seed(hash_, static_cast<uint64_t>(number));
  return *this;
}

Digest& Digest::add(std::string_view bytes) {
  for (size_t start = 0; start < bytes.size(); start += sizeof(int64_t)) {
    int64_t word = 0;
    std::memcpy(&word, bytes.data() + start, std::min(sizeof(word), bytes.size() - start));
    add(word);
  }
  return add(std::ssize(bytes));
}

Digest& Digest::add(const at::Tensor& tensor) {
  add(detail::describe(tensor));
  if (!tensor.defined() || tensor.layout() != at::kStrided) return *this;
  const at::Tensor real = tensor.is_complex() ? at::view_as_real(tensor.detach().resolve_conj()) : tensor.detach();
  if (real.is_floating_point()) {
    add_roughly(*this, sampled_elements<double>(real));
  } else {
    for (const int64_t element : sampled_elements<int64_t>(real)) add(element);
  }
  return *this;
}

Digest& Digest::add_file(const std::filesystem::path& path) try {
  constexpr uint64_t kMostBytes = uint64_t{16} << 10U;
  const detail::InputFile file(path);
  return add(static_cast<int64_t>(file.size())).add(file.first_bytes(kMostBytes));
} catch (const Error&) {
  return add("unreadable");
}

std::string Digest::text() const {
  constexpr int kDigits = 12;
  return detail::concat("checksum ", std::hex, std::setfill('0'), std::setw(kDigits), hash_ >> 16U);
}

}  // namespace lockstep
