#pragma once

#include <cstdint>

namespace lockstep::detail::simd {

/// The bits of 16-bit numbers.
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class Element>
struct MatrixOf {
  const Element* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  [[nodiscard]] const Element* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  [[nodiscard]] MatrixOf from(int64_t row, int64_t column) const {
    return {at(row, column), row_stride, column_stride};
  }
  [[nodiscard]] MatrixOf transposed() const { return {data, column_stride, row_stride}; }
};

using Matrix = MatrixOf<float>;

/// result[rows, columns] = left[rows, depth] * right[depth, columns] + addend.
template <class Element>
struct ProductWith {
  int64_t rows;
  int64_t columns;
  int64_t depth;  ///< At least 1.
  Matrix left;
  MatrixOf<Element> right;  ///< One of its strides is 1.
  float* result;
  int64_t result_stride;

  /// None, a row for all (with a stride of 0), or a matrix, which may be the result.
  const float* addend = nullptr;
  int64_t addend_stride = 0;

  /// The same, but added to what the result holds.
  [[nodiscard]] ProductWith accumulating(bool does = true) const {
    return does ? ProductWith{rows, columns, depth, left, right, result, result_stride, result, result_stride} : *this;
  }

  [[nodiscard]] ProductWith part(int64_t first_row, int64_t row_count, int64_t first_column,
                                 int64_t column_count) const {
    return {row_count,
            column_count,
            depth,
            left.from(first_row, 0),
            right.from(0, first_column),
            result + first_row * result_stride + first_column,
            result_stride,
            addend == nullptr ? nullptr : addend + first_row * addend_stride + first_column,
            addend_stride};
  }
};

using Product = ProductWith<float>;

/// Parts that start at multiples of this many columns waste no lanes, at any width.
inline constexpr int64_t kPartColumns = 16;

}  // namespace lockstep::detail::simd
