#include <lockstep/data/images/colour.h>

#include <algorithm>
#include <cmath>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep::detail {
namespace {

uint8_t to_byte(float value) {
  return static_cast<uint8_t>(std::clamp(value, 0.0F, 255.0F));
}

uint8_t grey_of(const std::array<uint8_t, 3>& pixel) {
  return to_byte(0.2989F * static_cast<float>(pixel[0]) + 0.587F * static_cast<float>(pixel[1]) +
                 0.114F * static_cast<float>(pixel[2]));
}

uint8_t scaled(uint8_t value, float centre, float factor) {
  return to_byte(static_cast<float>(value) * factor + centre * (1 - factor));
}

}  // namespace

Colours::Colours(const at::Tensor& image) {
  if (image.scalar_type() != at::kByte || image.size(0) != 3 || !image.is_cpu())
    fail("ColorJitter needs RGB in uint8, on the CPU, but got ", describe(image));
  tensor_ = image.permute({1, 2, 0}).clone(at::MemoryFormat::Contiguous);
  pixels_ = {static_cast<Pixel*>(tensor_.data_ptr()), tensor_.nbytes() / sizeof(Pixel)};
}

void Colours::scale_from(float centre, float factor) {
  std::array<uint8_t, UINT8_MAX + 1> table{};
  for (size_t value = 0; value < table.size(); ++value)
    table[value] = scaled(static_cast<uint8_t>(value), centre, factor);
  for (Pixel& pixel : pixels_) pixel = {table[pixel[0]], table[pixel[1]], table[pixel[2]]};
}

void Colours::scale_brightness(float factor) {
  if (factor != 1) scale_from(0, factor);
}

void Colours::scale_contrast(float factor) {
  if (factor == 1) return;
  double total = 0;
  for (const Pixel& pixel : pixels_) total += grey_of(pixel);
  scale_from(static_cast<float>(total / static_cast<double>(pixels_.size())), factor);
}

void Colours::scale_saturation(float factor) {
  if (factor == 1) return;
  for (Pixel& pixel : pixels_) {
    const float grey = grey_of(pixel);
    for (uint8_t& value : pixel) value = scaled(value, grey, factor);
  }
}

/// The largest and the smallest channel keep their values. The hue is counted in sixths of the wheel.
void Colours::turn_hue(float turns) {
  if (turns == 0) return;
  for (Pixel& pixel : pixels_) {
    const auto [low, high] = std::ranges::minmax(pixel);
    if (low == high) continue;
    const int largest = pixel[0] == high ? 0 : (pixel[1] == high ? 1 : 2);
    const auto spread = static_cast<float>(high - low);
    const float hue = static_cast<float>(2 * largest) +
                      static_cast<float>(pixel[(largest + 1) % 3] - pixel[(largest + 2) % 3]) / spread + 6 * turns;
    for (int channel = 0; channel < 3; ++channel) {
      const float ahead = hue - static_cast<float>(2 * channel);
      const float distance = std::abs(ahead - 6 * std::floor(ahead / 6 + 0.5F));
      pixel[channel] = to_byte(static_cast<float>(high) - spread * std::clamp(distance - 1, 0.0F, 1.0F) + 0.5F);
    }
  }
}

}  // namespace lockstep::detail
