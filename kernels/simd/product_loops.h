#pragma once

// A block of the right matrix is copied into panels two vectors wide, which stay in the second-level cache. Six rows of
// the left matrix, in the first-level cache, then meet each panel, and their sums stay in registers.

#include <array>
#include <memory>
#include <utility>

#include <lockstep/kernels/simd/product.h>
#include <lockstep/kernels/simd/vectors.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::simd::HWY_NAMESPACE {

inline constexpr int kTileRows = 6;
inline constexpr int64_t kPanelColumns = 2 * kLanes;
inline constexpr int64_t kBlockDepth = 256;
inline constexpr int64_t kBlockElements = kBlockDepth * 256;

/// At any width, matrices are transposed in squares of this side.
inline constexpr int64_t kSquare = 8;
using SquareRow = hn::FixedTag<float, kSquare>;

/// Packing a transposed matrix writes whole squares.
constexpr int64_t panel_elements(int64_t depth) {
  return (depth + kSquare - 1) / kSquare * kSquare * kPanelColumns;
}

template <int Rows, int Vectors>
HWY_INLINE void multiply_tile(const Product& strip, const float* panel, int64_t column) {
  float* const result = strip.result + column;
  for (int row = 0; row < Rows; ++row) {
    for (int64_t end = kPanelColumns; end > 0; end -= 16)
      __builtin_prefetch(result + row * strip.result_stride + end - 1, 1);
  }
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
        sums[row][vector] = hn::MulAdd(factor, right[vector], sums[row][vector]);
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

HWY_INLINE void transpose(hn::Vec<SquareRow> (&square)[kSquare]) {
  const SquareRow row;
  const hn::Repartition<double, SquareRow> twos;
  hn::Vec<decltype(twos)> pairs[kSquare];
  hn::Vec<SquareRow> quads[kSquare];
#pragma GCC unroll 4
  for (int i = 0; i < kSquare; i += 2) {
    pairs[i] = hn::BitCast(twos, hn::InterleaveLower(row, square[i], square[i + 1]));
    pairs[i + 1] = hn::BitCast(twos, hn::InterleaveUpper(row, square[i], square[i + 1]));
  }
#pragma GCC unroll 4
  for (int i = 0; i < kSquare; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    quads[i] = hn::BitCast(row, hn::InterleaveLower(twos, pairs[first], pairs[first + 2]));
    quads[i + 1] = hn::BitCast(row, hn::InterleaveUpper(twos, pairs[first], pairs[first + 2]));
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    square[i] = hn::ConcatLowerLower(row, quads[i + 4], quads[i]);
    square[i + 4] = hn::ConcatUpperUpper(row, quads[i + 4], quads[i]);
  }
}

inline void pack_right_from_columns(const Product block, float* panels) {
  for (int64_t column = 0; column < block.columns || column % kLanes != 0; column += kSquare) {
    float* const place = panels + column / kPanelColumns * panel_elements(block.depth) + column % kPanelColumns;
    for (int64_t step = 0; step < block.depth; step += kSquare) {
      hn::Vec<SquareRow> square[kSquare];
#pragma GCC unroll 8
      for (int64_t i = 0; i < kSquare; ++i) {
        const float* source = block.right.at(step, std::min(column + i, block.columns - 1));
        __builtin_prefetch(source + kSquare * block.right.column_stride);
        square[i] = load<SquareRow>(source, block.depth - step);
      }
      transpose(square);
#pragma GCC unroll 8
      for (int64_t i = 0; i < kSquare; ++i) store(place + (step + i) * kPanelColumns, square[i]);
    }
  }
}

inline void pack_right_from_rows(const Product block, float* panels) {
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
void multiply_strip(Product strip, const float* panels, int64_t rows_after) {
  // Far-apart columns would evict each other from the first-level cache.
  alignas(64) std::array<float, kBlockDepth * kSquare> copy;
  if (strip.left.row_stride == 1 && strip.left.column_stride > kSquare && strip.columns > 2 * kPanelColumns) {
    for (int64_t step = 0; step < strip.depth; ++step) {
      __builtin_prefetch(strip.left.at(int64_t{2} * kTileRows, step), 0, 2);
      store(&copy[step * kSquare], load<SquareRow>(strip.left.at(0, step), Rows + rows_after));
    }
    strip.left = {copy.data(), 1, kSquare};
  }
  int64_t column = 0;
  for (; column + kLanes < strip.columns; column += kPanelColumns, panels += panel_elements(strip.depth)) {
    multiply_tile<Rows, 2>(strip, panels, column);
  }
  if (column < strip.columns) multiply_tile<Rows, 1>(strip, panels, column);
}

inline void multiply_block(const Product& block) {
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
inline int64_t even_piece(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = (total + unit - 1) / unit;
  const int64_t pieces = (units - 1) / (most / unit) + 1;
  return (units + pieces - 1) / pieces * unit;
}

inline void multiply(const Product& product) {
  if (product.rows == 0 || product.columns == 0) return;
  const int64_t depth = even_piece(product.depth, kBlockDepth, kSquare);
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

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
