#include <lockstep/data/transforms.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep {

using detail::fail;

namespace {

constexpr int kAttempts = 10;

void check_interval(const char* name, Interval interval, double least, double most) {
  if (!(least <= interval.least && interval.least <= interval.most && interval.most <= most))
    fail(name, " must be a rising pair from ", least, " to ", most, ", not {", interval.least, ", ", interval.most,
         '}');
}

double draw(Interval interval, SampleRandom& random) {
  return std::lerp(interval.least, interval.most, random.uniform());
}

bool happens(double probability, SampleRandom& random) {
  if (!(probability >= 0 && probability <= 1)) fail("a transform's probability must be from 0 to 1, not ", probability);
  return random.uniform() < probability;
}

/// Two sides whose product is a share of `area`, and of which the first over the second is in `ratio`.
std::pair<int64_t, int64_t> draw_sides(int64_t area, Interval scale, Interval ratio, SampleRandom& random) {
  check_interval("a transform's scale", scale, 0, 1);
  check_interval("a transform's ratio", ratio, 1e-6, 1e6);
  const double part = static_cast<double>(area) * draw(scale, random);
  const double quotient = std::exp(draw({std::log(ratio.least), std::log(ratio.most)}, random));
  return {std::llrint(std::sqrt(part * quotient)), std::llrint(std::sqrt(part / quotient))};
}

Region place_at_random(ImageSize part, ImageSize whole, SampleRandom& random) {
  const int64_t top = random.below(whole.height - part.height + 1);
  return {top, random.below(whole.width - part.width + 1), part.height, part.width};
}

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

/// A copy of an RGB image in uint8, whose colours change as under torchvision's `adjust_` functions.
class Colours {
 public:
  explicit Colours(const at::Tensor& image) {
    if (image.scalar_type() != at::kByte || image.size(0) != 3 || !image.is_cpu())
      fail("ColorJitter needs RGB in uint8, on the CPU, but got ", detail::describe(image));
    tensor_ = image.permute({1, 2, 0}).clone(at::MemoryFormat::Contiguous);
    pixels_ = {static_cast<Pixel*>(tensor_.data_ptr()), tensor_.nbytes() / sizeof(Pixel)};
  }

  void scale_brightness(float factor) {
    if (factor != 1) scale_from(0, factor);
  }

  void scale_contrast(float factor) {
    if (factor == 1) return;
    double total = 0;
    for (const Pixel& pixel : pixels_) total += grey_of(pixel);
    scale_from(static_cast<float>(total / static_cast<double>(pixels_.size())), factor);
  }

  void scale_saturation(float factor) {
    if (factor == 1) return;
    for (Pixel& pixel : pixels_) {
      const float grey = grey_of(pixel);
      for (uint8_t& value : pixel) value = scaled(value, grey, factor);
    }
  }

  /// The largest and the smallest channel keep their values. The hue is counted in sixths of the wheel.
  void turn_hue(float turns) {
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

  [[nodiscard]] at::Tensor image() const { return tensor_.permute({2, 0, 1}); }

 private:
  using Pixel = std::array<uint8_t, 3>;

  void scale_from(float centre, float factor) {
    std::array<uint8_t, UINT8_MAX + 1> table{};
    for (size_t value = 0; value < table.size(); ++value)
      table[value] = scaled(static_cast<uint8_t>(value), centre, factor);
    for (Pixel& pixel : pixels_) pixel = {table[pixel[0]], table[pixel[1]], table[pixel[2]]};
  }

  at::Tensor tensor_;
  std::span<Pixel> pixels_;
};

}  // namespace

at::Tensor apply_transforms(const std::vector<Transform>& transforms, Image image, SampleRandom& random) {
  const bool is_mask = image.is_mask;
  for (const Transform& transform : transforms) {
    transform(image, random);
    image.is_mask = image.is_mask || is_mask;
  }
  return image.pixels();
}

void ResizeTo::operator()(Image& image, SampleRandom& /*random*/) const {
  image.resize(size.height, size.width, interpolation);
}

void Resize::operator()(Image& image, SampleRandom& /*random*/) const {
  const int64_t shorter = std::min(image.height(), image.width());
  image.resize(shorter_side * image.height() / shorter, shorter_side * image.width() / shorter, interpolation);
}

void CenterCrop::operator()(Image& image, SampleRandom& /*random*/) const {
  const auto start = [](int64_t spare) { return spare < 0 ? spare / 2 : std::llrint(static_cast<double>(spare) / 2); };
  image.crop({start(image.height() - size.height), start(image.width() - size.width), size.height, size.width});
}

void RandomCrop::operator()(Image& image, SampleRandom& random) const {
  const ImageSize padded(image.height() + 2 * padding, image.width() + 2 * padding);
  if (padded.height < size.height || padded.width < size.width) {
    fail("RandomCrop cannot take ", size.height, " x ", size.width, " from an image of ", image.height(), " x ",
         image.width(), ". Resize it first");
  }
  const Region region = place_at_random(size, padded, random);
  image.crop({region.top - padding, region.left - padding, size.height, size.width});
}

Region RandomResizedCrop::choose(int64_t height, int64_t width, SampleRandom& random) const {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const auto [columns, rows] = draw_sides(height * width, scale, ratio, random);
    if (rows > 0 && rows <= height && columns > 0 && columns <= width)
      return place_at_random({rows, columns}, {height, width}, random);
  }
  const int64_t rows = std::clamp<int64_t>(std::llrint(static_cast<double>(width) / ratio.least), 1, height);
  const int64_t columns = std::clamp<int64_t>(std::llrint(static_cast<double>(height) * ratio.most), 1, width);
  return {(height - rows) / 2, (width - columns) / 2, rows, columns};
}

void RandomResizedCrop::operator()(Image& image, SampleRandom& random) const {
  image.crop(choose(image.height(), image.width(), random));
  image.resize(size.height, size.width, interpolation);
}

void RandomHorizontalFlip::operator()(Image& image, SampleRandom& random) const {
  if (happens(probability, random)) image = Image(image.pixels().flip(2));
}

void RandomVerticalFlip::operator()(Image& image, SampleRandom& random) const {
  if (happens(probability, random)) image = Image(image.pixels().flip(1));
}

void ColorJitter::operator()(Image& image, SampleRandom& random) const {
  constexpr double kLargestFactor = 1e6;
  check_interval("ColorJitter's brightness", brightness, 0, kLargestFactor);
  check_interval("ColorJitter's contrast", contrast, 0, kLargestFactor);
  check_interval("ColorJitter's saturation", saturation, 0, kLargestFactor);
  check_interval("ColorJitter's hue", hue, -0.5, 0.5);
  Colours colours(image.pixels());
  std::array changes{std::pair(&Colours::scale_brightness, brightness), std::pair(&Colours::scale_contrast, contrast),
                     std::pair(&Colours::scale_saturation, saturation), std::pair(&Colours::turn_hue, hue)};
  for (int64_t left = std::ssize(changes); left > 0; --left) {
    std::swap(changes.at(left - 1), changes.at(random.below(left)));
    const auto& [change, amounts] = changes.at(left - 1);
    (colours.*change)(static_cast<float>(draw(amounts, random)));
  }
  image = Image(colours.image());
}

void RandomErasing::operator()(Image& image, SampleRandom& random) const {
  if (!happens(probability, random)) return;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const auto [rows, columns] = draw_sides(image.height() * image.width(), scale, ratio, random);
    if (rows >= image.height() || columns >= image.width()) continue;
    const Region region = place_at_random({rows, columns}, {image.height(), image.width()}, random);
    const at::Tensor pixels = image.pixels().clone();
    if (fill.size() != 1 && std::ssize(fill) != pixels.size(0))
      fail("RandomErasing has ", fill.size(), " values to fill ", pixels.size(0), " channels with");
    for (int64_t channel = 0; channel < pixels.size(0); ++channel)
      pixels[channel].narrow(0, region.top, rows).narrow(1, region.left, columns).fill_(fill[channel % fill.size()]);
    image = Image(pixels);
    return;
  }
}

}  // namespace lockstep
