#include <lockstep/distributed/backends/reduce_kernel.h>

#include <array>
#include <type_traits>

#include <lockstep/distributed/backends/simd.h>

namespace lockstep::detail {
namespace {

using c10::ScalarType;
using Sources = std::span<const std::byte* const>;

/// Small enough for the partial results to stay in the first-level cache.
constexpr int64_t kBlock = 1024;

template <ReduceOp Op, class Wide>
LOCKSTEP_SIMD_INLINE Wide combine(Wide left, Wide right) {
  if constexpr (Op == ReduceOp::Min) {
    return left <= right || left != left ? left : right;  // NOLINT(misc-redundant-expression): the test for NaN
  } else if constexpr (Op == ReduceOp::Max) {
    return left >= right || left != left ? left : right;  // NOLINT(misc-redundant-expression)
  } else if constexpr (std::is_integral_v<Wide>) {
    const auto wrapping = [](Wide value) { return uint64_t{static_cast<std::make_unsigned_t<Wide>>(value)}; };
    return static_cast<Wide>(Op == ReduceOp::Product ? wrapping(left) * wrapping(right)
                                                     : wrapping(left) + wrapping(right));
  } else {
    return Op == ReduceOp::Product ? left * right : left + right;
  }
}

template <class Element, class Wide, ReduceOp Op>
LOCKSTEP_SIMD_INLINE void reduce_blocks(const Buffer& result, Sources sources, int mean_of) {
  std::array<Wide, kBlock> partial;
  for (int64_t first = 0; first < result.count; first += kBlock) {
    const int64_t length = std::min(kBlock, result.count - first);
    const auto* source = reinterpret_cast<const Element*>(sources[0]) + first;
    for (int64_t i = 0; i < length; ++i) partial[i] = static_cast<Wide>(source[i]);
    for (const std::byte* start : sources.subspan(1)) {
      source = reinterpret_cast<const Element*>(start) + first;
      for (int64_t i = 0; i < length; ++i) partial[i] = combine<Op>(partial[i], static_cast<Wide>(source[i]));
    }
    if constexpr (Op == ReduceOp::Mean) {
      for (int64_t i = 0; i < length; ++i) partial[i] /= static_cast<Wide>(mean_of);
    }
    auto* destination = reinterpret_cast<Element*>(result.data) + first;
    for (int64_t i = 0; i < length; ++i) destination[i] = static_cast<Element>(partial[i]);
  }
}

template <class Element, class Wide = Element>
LOCKSTEP_SIMD_INLINE void reduce_as(const Buffer& result, Sources sources, Reduction reduction) {
  if (reduction.op == ReduceOp::Sum) {
    reduce_blocks<Element, Wide, ReduceOp::Sum>(result, sources, 1);
  } else if (reduction.op == ReduceOp::Min) {
    reduce_blocks<Element, Wide, ReduceOp::Min>(result, sources, 1);
  } else if (reduction.op == ReduceOp::Max) {
    reduce_blocks<Element, Wide, ReduceOp::Max>(result, sources, 1);
  } else if (reduction.op == ReduceOp::Product) {
    reduce_blocks<Element, Wide, ReduceOp::Product>(result, sources, 1);
  } else if constexpr (std::is_floating_point_v<Wide>) {
    reduce_blocks<Element, Wide, ReduceOp::Mean>(result, sources, reduction.mean_of);
  }
}

LOCKSTEP_SIMD_CLONES void reduce_floats(const Buffer& result, Sources sources, Reduction reduction) {
  if (result.type == ScalarType::Float) reduce_as<float>(result, sources, reduction);
  if (result.type == ScalarType::Double) reduce_as<double>(result, sources, reduction);
  if (result.type == ScalarType::Half) reduce_as<c10::Half, float>(result, sources, reduction);
  if (result.type == ScalarType::BFloat16) reduce_as<c10::BFloat16, float>(result, sources, reduction);
}

void reduce_integers(const Buffer& result, Sources sources, Reduction reduction) {
  if (result.type == ScalarType::Long) reduce_as<int64_t>(result, sources, reduction);
  if (result.type == ScalarType::Int) reduce_as<int32_t>(result, sources, reduction);
  if (result.type == ScalarType::Short) reduce_as<int16_t>(result, sources, reduction);
  if (result.type == ScalarType::Char) reduce_as<int8_t>(result, sources, reduction);
  if (result.type == ScalarType::Byte) reduce_as<uint8_t>(result, sources, reduction);
  if (result.type == ScalarType::Bool) {
    const bool any = reduction.op == ReduceOp::Sum || reduction.op == ReduceOp::Max;
    reduce_as<uint8_t>(result, sources, {any ? ReduceOp::Max : ReduceOp::Min});
  }
}

bool is_among(ScalarType type, std::initializer_list<ScalarType> types) {
  return std::ranges::find(types, type) != types.end();
}

bool is_float(ScalarType type) {
  return is_among(type, {ScalarType::Float, ScalarType::Double, ScalarType::Half, ScalarType::BFloat16});
}

}  // namespace

bool can_reduce(ScalarType type, ReduceOp op) {
  using enum ScalarType;
  return is_float(type) || (op != ReduceOp::Mean && is_among(type, {Long, Int, Short, Char, Byte, Bool}));
}

void reduce_into(const Buffer& result, Sources sources, Reduction reduction) {
  if (is_float(result.type)) {
    reduce_floats(result, sources, reduction);
  } else {
    reduce_integers(result, sources, reduction);
  }
}

}  // namespace lockstep::detail
