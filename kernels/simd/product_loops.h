#pragma once

// A block of the right matrix is copied, as float32, into panels a few vectors wide, which stay in the second-level
// cache. A strip of the left matrix, in the first-level cache, then meets each panel, and their sums stay in registers.

#include <array>
#include <memory>
#include <type_traits>
#include <utility>

#include <lockstep/kernels/simd/product.h>
#include <lockstep/kernels/simd/vectors.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::simd::HWY_NAMESPACE {

// Processors with AVX-512 have twice the registers, and mostly twice the second-level cache.
inline constexpr int kTileRows = kLanes == 16 ? 8 : 6;
inline constexpr int kTileVectors = kLanes == 16 ? 3 : 2;
inline constexpr int64_t kBlockDepth = kLanes == 16 ? 384 : 256;
inline constexpr int64_t kBlockElements = kBlockDepth * 256;
inline constexpr int64_t kPanelColumns = kTileVectors * kLanes;

/// At any width, matrices are transposed in squares of this side.
inline constexpr int64_t kSquare = 8;
using SquareRow = hn::FixedTag<float, kSquare>;

/// Packing a transposed matrix writes whole squares.
constexpr int64_t panel_elements(int64_t depth) {
  return (depth + kSquare - 1) / kSquare * kSquare * kPanelColumns;
}

template <int Rows, int Vectors = kTileVectors>
HWY_INLINE void multiply_tile(const Product& strip, const float* panel, int64_t column) {
  if constexpr (Vectors > 1) {
    if (strip.columns - column <= (Vectors - 1) * kLanes) return multiply_tile<Rows, Vectors - 1>(strip, panel, column);
  }
  float* const result = strip.result + column;
  for (int row = 0; row < Rows; ++row) {
    for (int64_t end = Vectors * kLanes; end > 0; end -= 16)
      __builtin_prefetch(result + row * strip.result_stride + end - 1, 1);
  }
  Vector sums[Rows][Vectors] = {};
  const float* left = strip.left.data;
#pragma GCC unroll 4
  for (int64_t step = strip.depth; step > 0; --step, left += strip.left.column_stride, panel += kPanelColumns) {
    Vector right[Vectors];
#pragma GCC unroll kTileVectors
    for (int vector = 0; vector < Vectors; ++vector) right[vector] = load(panel + vector * kLanes);
#pragma GCC unroll kTileRows
    for (int row = 0; row < Rows; ++row) {
      const Vector factor = splat(left[row * strip.left.row_stride]);
#pragma GCC unroll kTileVectors
      for (int vector = 0; vector < Vectors; ++vector) {
        sums[row][vector] = hn::MulAdd(factor, right[vector], sums[row][vector]);
      }
    }
  }
#pragma GCC unroll kTileRows
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll kTileVectors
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

/// As `load`, for 16 bits, of which AVX2 has no masked load.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_bits(const uint16_t* source, int64_t count) {
  constexpr int64_t kCount = hn::MaxLanes(Tag());
  if (HWY_LIKELY(count >= kCount)) return hn::LoadU(Tag(), source);
  std::array<uint16_t, kCount> padded;
  for (int64_t lane = 0; lane < kCount; ++lane) padded[lane] = lane < count ? source[lane] : 0;
  return hn::LoadU(Tag(), padded.data());
}

/// As `load`, but it gives float32.
template <class Tag = Floats, class Element>
HWY_INLINE hn::Vec<Tag> load_wide(const Element* source, int64_t count) {
  if constexpr (std::is_same_v<Element, float>) {
    return load<Tag>(source, count);
  } else {
    using Narrow = std::conditional_t<std::is_same_v<Element, BFloat16>, hwy::bfloat16_t, hwy::float16_t>;
    const auto bits = load_bits<hn::Rebind<uint16_t, Tag>>(reinterpret_cast<const uint16_t*>(source), count);
    return hn::PromoteTo(Tag(), hn::BitCast(hn::Rebind<Narrow, Tag>(), bits));
  }
}

template <class Element>
void pack_right_from_columns(const ProductWith<Element> block, float* panels) {
  for (int64_t column = 0; column < block.columns || column % kLanes != 0; column += kSquare) {
    float* const place = panels + column / kPanelColumns * panel_elements(block.depth) + column % kPanelColumns;
    for (int64_t step = 0; step < block.depth; step += kSquare) {
      hn::Vec<SquareRow> square[kSquare];
#pragma GCC unroll 8
      for (int64_t i = 0; i < kSquare; ++i) {
        const Element* source = block.right.at(step, std::min(column + i, block.columns - 1));
        __builtin_prefetch(source + kSquare * block.right.column_stride);
        square[i] = load_wide<SquareRow>(source, block.depth - step);
      }
      transpose(square);
#pragma GCC unroll 8
      for (int64_t i = 0; i < kSquare; ++i) store(place + (step + i) * kPanelColumns, square[i]);
    }
  }
}

template <class Element>
void pack_right_from_rows(const ProductWith<Element> block, float* panels) {
  constexpr int64_t kRowsAtOnce = 8;  // So that both the reads and the writes are in runs.
  for (int64_t first = 0; first < block.depth; first += kRowsAtOnce) {
    for (int64_t column = 0; column < block.columns; column += kPanelColumns) {
      float* const panel = panels + column / kPanelColumns * panel_elements(block.depth);
      const int64_t count = block.columns - column;
      for (int64_t step = first; step < std::min(first + kRowsAtOnce, block.depth); ++step) {
        const Element* source = block.right.at(step, 0) + column;
        __builtin_prefetch(source + kRowsAtOnce * block.right.row_stride);
#pragma GCC unroll kTileVectors
        for (int64_t lane = 0; lane < kPanelColumns; lane += kLanes) {
          if (lane < count) store(panel + step * kPanelColumns + lane, load_wide(source + lane, count - lane));
        }
      }
    }
  }
}

inline float* panels_of_this_thread() {
  struct alignas(64) Panels : std::array<float, kBlockElements> {};
  thread_local const auto panels = std::make_unique<Panels>();
  return panels->data();
}

/// The same block, with the first of its panels for a right matrix.
template <class Element>
Product packed(const ProductWith<Element>& block) {
  float* const panels = panels_of_this_thread();
  (block.right.column_stride == 1 ? pack_right_from_rows<Element> : pack_right_from_columns<Element>)(block, panels);
  return {block.rows,   block.columns,       block.depth,  block.left,         {panels, kPanelColumns},
          block.result, block.result_stride, block.addend, block.addend_stride};
}

/// `rows_after` is how many more the left matrix has.
template <int Rows>
void multiply_strip(Product strip, int64_t rows_after) {
  static_assert(Rows <= kSquare);
  // Far-apart columns would evict each other from the first-level cache.
  alignas(64) std::array<float, kBlockDepth * kSquare> copy;
  if (strip.left.row_stride == 1 && strip.left.column_stride > kSquare && strip.columns > 2 * kPanelColumns) {
    for (int64_t step = 0; step < strip.depth; ++step) {
      __builtin_prefetch(strip.left.at(int64_t{2} * kTileRows, step), 0, 2);
      store(&copy[step * kSquare], load<SquareRow>(strip.left.at(0, step), Rows + rows_after));
    }
    strip.left = {copy.data(), 1, kSquare};
  }
  const float* panel = strip.right.data;
  for (int64_t column = 0; column < strip.columns; column += kPanelColumns, panel += panel_elements(strip.depth)) {
    multiply_tile<Rows>(strip, panel, column);
  }
}

template <int... Fewer>
constexpr auto strips_by_height(std::integer_sequence<int, Fewer...>) {
  return std::array{&multiply_strip<Fewer + 1>...};
}

inline void multiply_packed(const Product& block) {
  static constexpr std::array kStrips = strips_by_height(std::make_integer_sequence<int, kTileRows>());
  for (int64_t row = 0; row < block.rows; row += kTileRows) {
    const int64_t rows = std::min<int64_t>(kTileRows, block.rows - row);
    kStrips[rows - 1](block.part(row, rows, 0, block.columns), block.rows - row - rows);
  }
}

/// The size of equal pieces of `total` that are multiples of `unit`, and at most `most`.
inline int64_t even_piece(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = (total + unit - 1) / unit;
  const int64_t pieces = (units - 1) / (most / unit) + 1;
  return (units + pieces - 1) / pieces * unit;
}

template <class Element = float>
void multiply(const ProductWith<Element>& product) {
  if (product.rows == 0 || product.columns == 0) return;
  const int64_t depth = even_piece(product.depth, kBlockDepth, kSquare);
  const int64_t columns = even_piece(product.columns, kBlockElements / depth, kPanelColumns);
  for (int64_t column = 0; column < product.columns; column += columns) {
    const auto band = product.part(0, product.rows, column, std::min(columns, product.columns - column));
    for (int64_t step = 0; step < product.depth; step += depth) {
      auto block = band.accumulating(step > 0);
      block.depth = std::min(depth, product.depth - step);
      block.left = band.left.from(0, step);
      block.right = band.right.from(step, 0);
      multiply_packed(packed(block));
    }
  }
}

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
