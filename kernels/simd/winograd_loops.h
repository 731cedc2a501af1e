#pragma once

#include <array>

#include <lockstep/kernels/simd/vectors.h>
#include <lockstep/kernels/simd/winograd.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::simd::HWY_NAMESPACE {

/// The matrix that takes a row or a column of a tile to its planes. As in Toom and Cook's method, each plane stands for
/// a polynomial's value at a point, and the last for that at infinity.
template <Tile Kind, int Step>
struct Transform {
  static constexpr int kPoints = Step + 2;
  static constexpr int kSide = Kind == Tile::OfOutputs ? Step : (Kind == Tile::OfFilter ? 3 : kPoints);

  static constexpr auto kFactors = [] {
    // The second set has half the rounding error of the usual 0, 1 and 2.
    const auto points = Step == 2 ? std::array{0., 1., -1., 0., 0.} : std::array{0., .75, -.75, 1.5, -1.5};
    std::array<std::array<float, kSide>, kPoints> factors{};
    for (int row = 0; row < kPoints; ++row) {
      std::array<double, kPoints> through_others{1};  // The polynomial that is 0 at the other points.
      double value = 1;
      for (int other = 0; other <= Step; ++other) {
        if (other == row) continue;
        for (int k = kPoints - 1; k >= 0; --k)
          through_others[k] = (k > 0 ? through_others[k - 1] : 0) - points[other] * through_others[k];
        if (row <= Step) value *= points[row] - points[other];
      }
      double power = Kind == Tile::OfFilter ? 1 / value : 1;
      for (int k = 0; k < kSide; power *= row <= Step ? points[row] : 0, ++k) {
        const double of_powers = row <= Step ? power : (k == kSide - 1 ? 1 : 0);
        factors[row][k] = static_cast<float>(Kind == Tile::OfInputs ? through_others[k] : of_powers);
      }
    }
    return factors;
  }();

  /// Calls `write(i, element)` for the product of the matrix, or of its transpose, with the elements `read(k)`.
  template <bool IsTransposed>
  HWY_INLINE static void apply(const auto& read, const auto& write) {
    constexpr int kIn = IsTransposed ? kPoints : kSide;
    Vector in[kIn];
#pragma GCC unroll 6
    for (int k = 0; k < kIn; ++k) in[k] = read(k);
#pragma GCC unroll 6
    for (int i = 0; i < (IsTransposed ? kSide : kPoints); ++i) {
      Vector sum = splat(-0.0F);  // Adding to it is no operation.
#pragma GCC unroll 6
      for (int k = 0; k < kIn; ++k) {
        const float factor = IsTransposed ? kFactors[k][i] : kFactors[i][k];
        if (factor != 0) sum += in[k] * splat(factor);
      }
      write(i, sum);
    }
  }
};

inline constexpr int64_t kOutside = -1;

/// Where each pixel of a tile starts, by row and column.
template <int Side>
auto pixels_of(const Tiling& tiling, int64_t tile) {
  const int64_t image = tile / (tiling.rows * tiling.columns);
  const int64_t top = tile / tiling.columns % tiling.rows * tiling.step - tiling.top;
  const int64_t left = tile % tiling.columns * tiling.step - tiling.left;
  std::array<std::array<int64_t, Side>, Side> pixels;
  for (int64_t y = top; y < top + Side; ++y) {
    for (int64_t x = left; x < left + Side; ++x) {
      const bool is_inside = y >= 0 && y < tiling.height && x >= 0 && x < tiling.width;
      pixels[y - top][x - left] =
          is_inside ? ((image * tiling.height + y) * tiling.width + x) * tiling.channels : kOutside;
    }
  }
  return pixels;
}

template <Tile Kind, int Step>
void tiles_to_planes(const Tiling tiling, const float* images, const Planes planes) {
  using Line = Transform<Kind, Step>;
  for (int64_t tile = 0; tile < planes.count; ++tile) {
    const auto pixels = pixels_of<Line::kSide>(tiling, planes.first + tile);
    for (int64_t channel = 0; channel < tiling.channels; channel += kLanes) {
      const int64_t place = tile * tiling.channels + channel;
      std::array<std::array<std::array<float, kLanes>, Line::kPoints>, Line::kSide> rows;
      for (int y = 0; y < Line::kSide; ++y) {
        Line::template apply<false>(
            [&](int x) HWY_ATTR { return pixels[y][x] == kOutside ? splat(0) : load(images + pixels[y][x] + channel); },
            [&](int x, Vector value) HWY_ATTR { store(rows[y][x].data(), value); });
      }
      for (int x = 0; x < Line::kPoints; ++x) {
        Line::template apply<false>([&](int y) HWY_ATTR { return load(rows[y][x].data()); },
                                    [&](int y, Vector value)
                                        HWY_ATTR { store(planes[Line::kPoints * y + x] + place, value); });
      }
    }
  }
}

template <Tile Kind, int Step>
void planes_to_tiles(const Tiling tiling, float* images, const Planes planes, const float* bias) {
  using Line = Transform<Kind, Step>;
  for (int64_t tile = 0; tile < planes.count; ++tile) {
    const auto pixels = pixels_of<Line::kSide>(tiling, planes.first + tile);
    for (int64_t channel = 0; channel < tiling.channels; channel += kLanes) {
      const int64_t place = tile * tiling.channels + channel;
      std::array<std::array<std::array<float, kLanes>, Line::kSide>, Line::kPoints> rows;
      for (int y = 0; y < Line::kPoints; ++y) {
        Line::template apply<true>([&](int x) HWY_ATTR { return load(planes[Line::kPoints * y + x] + place); },
                                   [&](int x, Vector value) HWY_ATTR { store(rows[y][x].data(), value); });
      }
      const Vector shift = bias == nullptr ? splat(0) : load(bias + channel);
      for (int x = 0; x < Line::kSide; ++x) {
        Line::template apply<true>([&](int y) HWY_ATTR { return load(rows[y][x].data()); },
                                   [&](int y, Vector value) HWY_ATTR {
                                     if (pixels[y][x] == kOutside) return;
                                     float* const result = images + pixels[y][x] + channel;
                                     store(result, value + (Kind == Tile::OfInputs ? load(result) : shift));
                                   });
      }
    }
  }
}

/// Calls `work.operator()<Kind, Step>()` for those of the tiling.
void for_kind_of(const Tiling& tiling, const auto& work) {
  const auto with_step = [&]<Tile Kind>() {
    if (tiling.tile == Kind)
      tiling.step == 2 ? work.template operator()<Kind, 2>() : work.template operator()<Kind, 4>();
  };
  with_step.template operator()<Tile::OfOutputs>();
  with_step.template operator()<Tile::OfFilter>();
  with_step.template operator()<Tile::OfInputs>();
}

inline void to_planes(const Tiling& tiling, const float* images, const Planes& planes) {
  for_kind_of(tiling, [&]<Tile Kind, int Step>() { tiles_to_planes<Kind, Step>(tiling, images, planes); });
}

inline void from_planes(const Tiling& tiling, float* images, const Planes& planes, const float* bias) {
  for_kind_of(tiling, [&]<Tile Kind, int Step>() { planes_to_tiles<Kind, Step>(tiling, images, planes, bias); });
}

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
