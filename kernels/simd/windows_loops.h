#pragma once

#include <cmath>

#include <lockstep/kernels/simd/vectors.h>
#include <lockstep/kernels/simd/windows.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::simd::HWY_NAMESPACE {

/// Where a window starts along an axis, and the part of it that is not padding.
struct Reach {
  int64_t start, begin, end;

  Reach(const Axis& axis, int64_t place)
      : start(place * axis.stride - axis.padding),
        begin(std::clamp(-start, int64_t{0}, axis.window)),
        end(std::clamp(axis.length - start, begin, axis.window)) {}
};

/// Goes through the windows without dividing.
class Slide {
 public:
  Slide(const Windows& windows, int64_t first)
      : windows_(windows),
        rows_(windows.vertical.places()),
        columns_(windows.horizontal.places()),
        image_(first / windows.per_image()),
        row_(first / columns_ % rows_),
        column_(first % columns_) {}

  [[nodiscard]] Reach down() const { return {windows_.vertical, row_}; }
  [[nodiscard]] Reach across() const { return {windows_.horizontal, column_}; }

  /// The number, among all the images' pixels, of this one in the present image.
  [[nodiscard]] int64_t pixel(int64_t y, int64_t x) const {
    return (image_ * windows_.vertical.length + y) * windows_.horizontal.length + x;
  }

  void skip_in_row(int64_t count) { column_ += count; }

  void advance() {
    if (++column_ < columns_) return;
    column_ = 0;
    if (++row_ < rows_) return;
    row_ = 0;
    ++image_;
  }

 private:
  Windows windows_;
  int64_t rows_, columns_, image_, row_, column_;
};

HWY_INLINE void add_run(const float* source, int64_t count, float* sums) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(sums + i, load(sums + i, count - i) + load(source + i, count - i), count - i);
  }
}

// These two write whole vectors, which is much faster than a part of one, and leave the excess to be overwritten.

HWY_INLINE float* append_zeroes(int64_t count, float* end) {
  for (int64_t i = 0; i < count; i += kLanes) store(end + i, splat(0));
  return end + count;
}

HWY_INLINE float* append_run(const float* source, int64_t count, float* end) {
  for (int64_t i = 0; i < count; i += kLanes) store(end + i, load(source + i, count - i));
  return end + count;
}

inline void copy_patches(const Windows& windows, const float* images, int64_t first, int64_t count, float* patches) {
  const int64_t channels = windows.channels;
  const int64_t width = windows.horizontal.window;
  const int64_t height = windows.vertical.window;
  const int64_t line = windows.horizontal.length * channels;
  const int64_t step = windows.horizontal.stride * channels;
  for (Slide slide(windows, first); count > 0; --count, slide.advance()) {
    const Reach down = slide.down();
    const Reach across = slide.across();
    if (down.end - down.begin == height && across.end - across.begin == width) {
      // The next windows are clear of the padding too, up to the right edge.
      const int64_t more =
          std::min(count - 1, (windows.horizontal.length - width - across.start) / windows.horizontal.stride);
      const float* corner = images + slide.pixel(down.start, across.start) * channels;
      for (int64_t window = 0; window <= more; ++window, corner += step) {
        for (int64_t y = 0; y < height; ++y) patches = append_run(corner + y * line, width * channels, patches);
      }
      slide.skip_in_row(more);
      count -= more;
      continue;
    }
    patches = append_zeroes(down.begin * width * channels, patches);
    for (int64_t y = down.begin; y < down.end; ++y) {
      patches = append_zeroes(across.begin * channels, patches);
      patches = append_run(images + slide.pixel(down.start + y, across.start + across.begin) * channels,
                           (across.end - across.begin) * channels, patches);
      patches = append_zeroes((width - across.end) * channels, patches);
    }
    patches = append_zeroes((height - down.end) * width * channels, patches);
  }
}

inline void add_patches(const Windows& windows, float* images, int64_t first, int64_t count, const float* patches) {
  const int64_t channels = windows.channels;
  for (Slide slide(windows, first); count > 0; --count, slide.advance(), patches += windows.patch_elements()) {
    const Reach down = slide.down();
    const Reach across = slide.across();
    for (int64_t y = down.begin; y < down.end; ++y) {
      add_run(patches + (y * windows.horizontal.window + across.begin) * channels,
              (across.end - across.begin) * channels,
              images + slide.pixel(down.start + y, across.start + across.begin) * channels);
    }
  }
}

inline void find_maxima(const Windows& windows, const float* image, float* maxima, int64_t* pixels) {
  const hn::ScalableTag<int32_t> numbers;
  const hn::ScalableTag<int64_t> wide_numbers;
  const int64_t channels = windows.channels;
  Slide slide(windows, 0);
  for (int64_t left = windows.per_image(); left > 0; --left, slide.advance(), maxima += channels, pixels += channels) {
    const Reach down = slide.down();
    const Reach across = slide.across();
    const int64_t corner = slide.pixel(down.start + down.begin, across.start + across.begin);
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const int64_t count = channels - channel;
      Vector most = splat(-INFINITY);
      auto where = hn::Set(numbers, static_cast<int>(corner));
      for (int64_t y = 0, row = corner; y < down.end - down.begin; ++y, row += windows.horizontal.length) {
        for (int64_t pixel = row; pixel < row + across.end - across.begin; ++pixel) {
          const Vector value = load(image + pixel * channels + channel, count);
          const auto wins = hn::Or(value > most, hn::IsNaN(value));
          most = hn::IfThenElse(wins, value, most);
          where = hn::IfThenElse(hn::RebindMask(numbers, wins), hn::Set(numbers, static_cast<int>(pixel)), where);
        }
      }
      store(maxima + channel, most, count);
      store(pixels + channel, hn::PromoteTo(wide_numbers, hn::LowerHalf(where)), count);
      if (count <= kLanes / 2) continue;
      const auto upper = hn::UpperHalf(hn::Rebind<int32_t, hn::ScalableTag<int64_t>>(), where);
      store(pixels + channel + kLanes / 2, hn::PromoteTo(wide_numbers, upper), count - kLanes / 2);
    }
  }
}

inline void add_rows(const float* rows, int64_t count, int64_t length, float* sums) {
  constexpr int64_t kCachedRows = 128;
  for (; count > 0; count -= kCachedRows, rows += kCachedRows * length) {
    for (int64_t column = 0; column < length; column += kLanes) {
      Vector total = splat(0);
      for (int64_t row = 0; row < std::min(count, kCachedRows); ++row)
        total += load(rows + row * length + column, length - column);
      store(sums + column, load(sums + column, length - column) + total, length - column);
    }
  }
}

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
