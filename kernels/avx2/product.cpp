// A block of the right matrix is copied into panels of 16 columns, which stay in the second-level cache. Six rows of
// the left matrix, in the first-level cache, then meet each panel, and their 96 sums stay in registers.

#include <lockstep/kernels/avx2/product.h>

#include <array>
#include <memory>
#include <utility>

#include <lockstep/kernels/avx2/vectors.h>

namespace lockstep::detail::avx2 {
namespace {

constexpr int kTileRows = 6;
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockElements = kBlockDepth * 256;

/// Packing a transposed matrix writes whole squares.
constexpr int64_t panel_elements(int64_t depth) {
  return (depth + kLanes - 1) / kLanes * kLanes * kPanelColumns;
}

// NOLINTBEGIN(modernize-avoid-c-arrays): a vector type loses its alignment as a template argument

template <int Rows, int Vectors>
LOCKSTEP_AVX2_INLINE void multiply_tile(const Product& strip, const float* panel, int64_t column) {
  float* const result = strip.result + column;
  for (int row = 0; row < Rows; ++row) __builtin_prefetch(result + row * strip.result_stride + kPanelColumns - 1, 1);
  Vector sums[Rows][Vectors] = {};
  const float* left = strip.left.data;
#pragma GCC unroll 4
  for (int64_t step = strip.depth; step > 0; --step, left += strip.left.column_stride, panel += kPanelColumns) {
    Vector right[Vectors];
#pragma GCC unroll 2
    for (int vector = 0; vector < Vectors; ++vector) right[vector] = load(panel + vector * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Vector factor = splat(left[row * strip.left.row_stride]);
#pragma GCC unroll 2
      for (int vector = 0; vector < Vectors; ++vector) {
        sums[row][vector] = multiply_add(factor, right[vector], sums[row][vector]);
      }
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 2
    for (int vector = 0; vector < Vectors; ++vector) {
      const int64_t first = vector * kLanes;
      const int64_t count = vector + 1 < Vectors ? kLanes : strip.columns - column - first;
      Vector sum = sums[row][vector];
      if (strip.addend != nullptr) sum += load(strip.addend + row * strip.addend_stride + column + first, count);
      store(result + row * strip.result_stride + first, sum, count);
    }
  }
}

LOCKSTEP_AVX2_INLINE void transpose(Vector (&square)[kLanes]) {
  Vector pairs[kLanes];
  Vector quads[kLanes];
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xEE);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    square[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    square[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

LOCKSTEP_AVX2 void pack_right_from_columns(const Product block, float* panels) {
  for (int64_t column = 0; column < block.columns; column += kLanes) {
    float* const place = panels + column / kPanelColumns * panel_elements(block.depth) + column % kPanelColumns;
    for (int64_t step = 0; step < block.depth; step += kLanes) {
      Vector square[kLanes];
#pragma GCC unroll 8
      for (int64_t i = 0; i < kLanes; ++i) {
        const float* source = block.right.at(step, std::min(column + i, block.columns - 1));
        __builtin_prefetch(source + kLanes * block.right.column_stride);
        square[i] = load(source, block.depth - step);
      }
      transpose(square);
#pragma GCC unroll 8
      for (int64_t i = 0; i < kLanes; ++i) store(place + (step + i) * kPanelColumns, square[i]);
    }
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

LOCKSTEP_AVX2 void pack_right_from_rows(const Product block, float* panels) {
  constexpr int64_t kRowsAtOnce = 8;  // So that both the reads and the writes are in runs.
  for (int64_t first = 0; first < block.depth; first += kRowsAtOnce) {
    for (int64_t column = 0; column < block.columns; column += kPanelColumns) {
      float* const panel = panels + column / kPanelColumns * panel_elements(block.depth);
      const int64_t count = block.columns - column;
      for (int64_t step = first; step < std::min(first + kRowsAtOnce, block.depth); ++step) {
        const float* source = block.right.at(step, 0) + column;
        __builtin_prefetch(source + kRowsAtOnce * block.right.row_stride);
        store(panel + step * kPanelColumns, load(source, count));
        if (count > kLanes) store(panel + step * kPanelColumns + kLanes, load(source + kLanes, count - kLanes));
      }
    }
  }
}

/// `rows_after` is how many more the left matrix has.
template <int Rows>
LOCKSTEP_AVX2 void multiply_strip(Product strip, const float* panels, int64_t rows_after) {
  // Far-apart columns would evict each other from the first-level cache.
  alignas(64) std::array<float, kBlockDepth * kLanes> copy;
  if (strip.left.row_stride == 1 && strip.left.column_stride > kLanes && strip.columns > 2 * kPanelColumns) {
    for (int64_t step = 0; step < strip.depth; ++step) {
      __builtin_prefetch(strip.left.at(int64_t{2} * kTileRows, step), 0, 2);
      store(&copy[step * kLanes], load(strip.left.at(0, step), Rows + rows_after));
    }
    strip.left = {copy.data(), 1, kLanes};
  }
  int64_t column = 0;
  for (; column + kLanes < strip.columns; column += kPanelColumns, panels += panel_elements(strip.depth)) {
    multiply_tile<Rows, 2>(strip, panels, column);
  }
  if (column < strip.columns) multiply_tile<Rows, 1>(strip, panels, column);
}

void multiply_block(const Product& block) {
  static constexpr std::array kStrips{&multiply_strip<1>, &multiply_strip<2>, &multiply_strip<3>,
                                      &multiply_strip<4>, &multiply_strip<5>, &multiply_strip<kTileRows>};
  struct alignas(64) Panels : std::array<float, kBlockElements> {};
  thread_local const auto panels = std::make_unique<Panels>();
  (block.right.column_stride == 1 ? pack_right_from_rows : pack_right_from_columns)(block, panels->data());
  for (int64_t row = 0; row < block.rows; row += kTileRows) {
    const int64_t rows = std::min<int64_t>(kTileRows, block.rows - row);
    kStrips[rows - 1](block.part(row, rows, 0, block.columns), panels->data(), block.rows - row - rows);
  }
}

/// The size of equal pieces of `total` that are multiples of `unit`, and at most `most`.
int64_t even_piece(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = (total + unit - 1) / unit;
  const int64_t pieces = (units - 1) / (most / unit) + 1;
  return (units + pieces - 1) / pieces * unit;
}

}  // namespace

void multiply(const Product& product) {
  if (product.rows == 0 || product.columns == 0) return;
  const int64_t depth = even_piece(product.depth, kBlockDepth, kLanes);
  const int64_t columns = even_piece(product.columns, kBlockElements / depth, kPanelColumns);
  for (int64_t column = 0; column < product.columns; column += columns) {
    const Product band = product.part(0, product.rows, column, std::min(columns, product.columns - column));
    for (int64_t step = 0; step < product.depth; step += depth) {
      Product block = band.accumulating(step > 0);
      block.depth = std::min(depth, product.depth - step);
      block.left = band.left.from(0, step);
      block.right = band.right.from(step, 0);
      multiply_block(block);
    }
  }
}

}  // namespace lockstep::detail::avx2
