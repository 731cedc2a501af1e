#include <lockstep/data/normalize.h>

#include <algorithm>
#include <array>
#include <cmath>

#include <ATen/ops/empty_like.h>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep {
namespace {

/// A multiple of each number of channels, and of every vector's width.
constexpr size_t kRun = 48;
using Factors = std::array<float, kRun>;

/// One pass, where LibTorch's operators take three and cannot vectorise over three channels.
#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
void scale_bytes(const uint8_t* __restrict in, float* __restrict out, size_t count, const Factors scale,
                 const Factors shift) {
  size_t done = 0;
  for (; done + kRun <= count; done += kRun) {
    for (size_t place = 0; place < kRun; ++place)
      out[done + place] = static_cast<float>(in[done + place]) * scale[place] + shift[place];
  }
  for (size_t place = 0; done + place < count; ++place)
    out[done + place] = static_cast<float>(in[done + place]) * scale[place] + shift[place];
}

}  // namespace

Normalize::Normalize(std::vector<double> mean, std::vector<double> deviation)
    : mean_(std::move(mean)), deviation_(std::move(deviation)) {
  if (mean_.empty() || mean_.size() != deviation_.size() ||
      !std::ranges::all_of(mean_, [](double it) { return std::isfinite(it); }) ||
      !std::ranges::all_of(deviation_, [](double it) { return it > 0 && std::isfinite(it); })) {
    detail::fail("Normalize needs a mean and a deviation above 0 for each channel, but got [", detail::join(mean_),
                 "] and [", detail::join(deviation_), ']');
  }
}

at::Tensor Normalize::operator()(const at::Tensor& images) const {
  const at::ScalarType type = images.defined() ? images.scalar_type() : at::kBool;
  if ((type != at::kByte && type != at::kUInt16 && !at::isFloatingType(type)) || images.dim() != 4 ||
      images.size(1) != std::ssize(mean_))
    detail::fail("Normalize needs images [N, ", mean_.size(), ", H, W], but got ", detail::describe(images));
  const double full = type == at::kByte ? UINT8_MAX : (type == at::kUInt16 ? UINT16_MAX : 1);
  const auto scale = [&](size_t channel) { return static_cast<float>(1 / (full * deviation_[channel])); };
  const auto shift = [&](size_t channel) { return static_cast<float>(-mean_[channel] / deviation_[channel]); };

  at::Tensor result = at::empty_like(images, at::kFloat);
  if (images.is_cpu() && type == at::kByte && kRun % mean_.size() == 0 &&
      images.is_contiguous(at::MemoryFormat::ChannelsLast)) {
    Factors scales{};
    Factors shifts{};
    for (size_t place = 0; place < kRun; ++place) {
      scales[place] = scale(place % mean_.size());
      shifts[place] = shift(place % mean_.size());
    }
    scale_bytes(images.const_data_ptr<uint8_t>(), result.data_ptr<float>(), images.numel(), scales, shifts);
    return result;
  }
  // Numbers go to a GPU's kernel as they are, where a tensor of them would have to be uploaded.
  result.copy_(images);
  for (size_t channel = 0; channel < mean_.size(); ++channel)
    result.select(1, static_cast<int64_t>(channel)).mul_(scale(channel)).add_(shift(channel));
  return result;
}

}  // namespace lockstep
