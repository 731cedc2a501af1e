#include <lockstep/kernels/avx2/winograd.h>

#include <array>

#include <lockstep/kernels/avx2/vectors.h>

namespace lockstep::detail::avx2 {
namespace {

/// A row or column of a tile, of which a smaller tile uses the start.
struct Line {
  Vector at[4];  // NOLINT(modernize-avoid-c-arrays): a vector type loses its alignment as a template argument
};

template <Tile Kind>
LOCKSTEP_AVX2_INLINE Line expand(Vector a, Vector b, Vector c, Vector d) {
  if constexpr (Kind == Tile::OfInputs) return {a - c, b + c, c - b, b - d};
  if constexpr (Kind == Tile::OfFilter) return {a, (a + c + b) * splat(0.5F), (a + c - b) * splat(0.5F), c};
  return {a, a + b, a - b, -b};
}

template <Tile Kind>
LOCKSTEP_AVX2_INLINE Line contract(Vector a, Vector b, Vector c, Vector d) {
  if constexpr (Kind == Tile::OfInputs) return {a, b - c + d, b + c - a, -d};
  if constexpr (Kind == Tile::OfFilter) {
    return {a + (b + c) * splat(0.5F), (b - c) * splat(0.5F), (b + c) * splat(0.5F) + d};
  }
  return {a + b + c, b - c - d};
}

constexpr int64_t kOutside = -1;

/// Where each pixel of a tile starts, by row and column.
using Pixels = std::array<std::array<int64_t, 4>, 4>;

template <int Side>
Pixels pixels_of(const Tiling& tiling, int64_t tile) {
  const int64_t image = tile / (tiling.rows * tiling.columns);
  const int64_t top = tile / tiling.columns % tiling.rows * 2 - tiling.top;
  const int64_t left = tile % tiling.columns * 2 - tiling.left;
  Pixels pixels;
  for (int64_t y = top; y < top + Side; ++y) {
    for (int64_t x = left; x < left + Side; ++x) {
      const bool is_inside = y >= 0 && y < tiling.height && x >= 0 && x < tiling.width;
      pixels[y - top][x - left] =
          is_inside ? ((image * tiling.height + y) * tiling.width + x) * tiling.channels : kOutside;
    }
  }
  return pixels;
}

template <Tile Kind>
LOCKSTEP_AVX2 void tiles_to_planes(const Tiling tiling, const float* images, const Planes planes) {
  constexpr int kSide = static_cast<int>(Kind);
  for (int64_t tile = 0; tile < planes.count; ++tile) {
    const Pixels pixels = pixels_of<kSide>(tiling, planes.first + tile);
    for (int64_t channel = 0; channel < tiling.channels; channel += kLanes) {
      std::array<Line, 4> rows{};
#pragma GCC unroll 4
      for (int y = 0; y < kSide; ++y) {
        Line row{};
#pragma GCC unroll 4
        for (int x = 0; x < kSide; ++x) {
          if (pixels[y][x] != kOutside) row.at[x] = load(images + pixels[y][x] + channel);
        }
        rows[y] = expand<Kind>(row.at[0], row.at[1], row.at[2], row.at[3]);
      }
#pragma GCC unroll 4
      for (int64_t x = 0; x < 4; ++x) {
        const Line column = expand<Kind>(rows[0].at[x], rows[1].at[x], rows[2].at[x], rows[3].at[x]);
#pragma GCC unroll 4
        for (int64_t y = 0; y < 4; ++y) store(planes[4 * y + x] + tile * tiling.channels + channel, column.at[y]);
      }
    }
  }
}

template <Tile Kind>
LOCKSTEP_AVX2 void planes_to_tiles(const Tiling tiling, float* images, const Planes planes, const float* bias) {
  constexpr int kSide = static_cast<int>(Kind);
  for (int64_t tile = 0; tile < planes.count; ++tile) {
    const Pixels pixels = pixels_of<kSide>(tiling, planes.first + tile);
    for (int64_t channel = 0; channel < tiling.channels; channel += kLanes) {
      const int64_t place = tile * tiling.channels + channel;
      std::array<Line, 4> rows;
#pragma GCC unroll 4
      for (int64_t y = 0; y < 4; ++y) {
        rows[y] = contract<Kind>(load(planes[4 * y] + place), load(planes[4 * y + 1] + place),
                                 load(planes[4 * y + 2] + place), load(planes[4 * y + 3] + place));
      }
      const Vector shift = bias == nullptr ? splat(0) : load(bias + channel);
#pragma GCC unroll 4
      for (int x = 0; x < kSide; ++x) {
        const Line column = contract<Kind>(rows[0].at[x], rows[1].at[x], rows[2].at[x], rows[3].at[x]);
#pragma GCC unroll 4
        for (int y = 0; y < kSide; ++y) {
          if (pixels[y][x] == kOutside) continue;
          float* const result = images + pixels[y][x] + channel;
          store(result, column.at[y] + (Kind == Tile::OfInputs ? load(result) : shift));
        }
      }
    }
  }
}

}  // namespace

LOCKSTEP_AVX2 void to_planes(const Tiling& tiling, const float* images, const Planes& planes) {
  if (tiling.tile == Tile::OfInputs) tiles_to_planes<Tile::OfInputs>(tiling, images, planes);
  if (tiling.tile == Tile::OfFilter) tiles_to_planes<Tile::OfFilter>(tiling, images, planes);
  if (tiling.tile == Tile::OfOutputs) tiles_to_planes<Tile::OfOutputs>(tiling, images, planes);
}

LOCKSTEP_AVX2 void from_planes(const Tiling& tiling, float* images, const Planes& planes, const float* bias) {
  if (tiling.tile == Tile::OfInputs) planes_to_tiles<Tile::OfInputs>(tiling, images, planes, bias);
  if (tiling.tile == Tile::OfFilter) planes_to_tiles<Tile::OfFilter>(tiling, images, planes, bias);
  if (tiling.tile == Tile::OfOutputs) planes_to_tiles<Tile::OfOutputs>(tiling, images, planes, bias);
}

}  // namespace lockstep::detail::avx2
