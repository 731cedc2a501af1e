#include <lockstep/distributed/backends/reduce_kernel.h>

#include <array>
#include <type_traits>

#include <lockstep/distributed/backends/simd.h>

namespace lockstep::detail {
namespace {

using c10::ScalarType;

struct Operands {
  Buffer result;
  std::span<const std::byte* const> sources;
  std::span<std::byte* const> copies;
};

/// Short, so that the processor reads and writes all the arrays at once.
constexpr int64_t kBlock = 64;

/// The hardware's prefetching stops at every page, and the other ranks' elements lie in other cores' caches.
constexpr int64_t kBytesAhead = 2048;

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
LOCKSTEP_SIMD_INLINE void reduce_block(const Operands& operands, int mean_of, int64_t first, int64_t length) {
  std::array<Wide, kBlock> partial;
  const auto* source = reinterpret_cast<const Element*>(operands.sources[0]) + first;
  for (int64_t i = 0; i < length; ++i) partial[i] = static_cast<Wide>(source[i]);
  for (const std::byte* start : operands.sources.subspan(1)) {
    source = reinterpret_cast<const Element*>(start) + first;
    for (int64_t i = 0; i < length; ++i) partial[i] = combine<Op>(partial[i], static_cast<Wide>(source[i]));
  }
  if constexpr (Op == ReduceOp::Mean) {
    for (int64_t i = 0; i < length; ++i) partial[i] /= static_cast<Wide>(mean_of);
  }
  for (size_t copy = 0; copy <= operands.copies.size(); ++copy) {
    auto* destination =
        reinterpret_cast<Element*>(copy == 0 ? operands.result.data : operands.copies[copy - 1]) + first;
    for (int64_t i = 0; i < length; ++i) destination[i] = static_cast<Element>(partial[i]);
  }
}

template <class Element, class Wide, ReduceOp Op>
LOCKSTEP_SIMD_INLINE void reduce_blocks(const Operands& operands, int mean_of) {
  constexpr int64_t kWidth = sizeof(Element);
  const int64_t count = operands.result.count;
  int64_t first = 0;
  for (; first + kBlock <= count; first += kBlock) {
    if (const int64_t ahead = first * kWidth + kBytesAhead; ahead + kBlock * kWidth <= count * kWidth) {
      for (const std::byte* source : operands.sources) {
        for (int64_t byte = 0; byte < kBlock * kWidth; byte += kCacheLine) __builtin_prefetch(source + ahead + byte);
      }
    }
    reduce_block<Element, Wide, Op>(operands, mean_of, first, kBlock);
  }
  reduce_block<Element, Wide, Op>(operands, mean_of, first, count % kBlock);
}

template <class Element, class Wide = Element>
LOCKSTEP_SIMD_INLINE void reduce_as(const Operands& operands, Reduction reduction) {
  if (reduction.op == ReduceOp::Sum) {
    reduce_blocks<Element, Wide, ReduceOp::Sum>(operands, 1);
  } else if (reduction.op == ReduceOp::Min) {
    reduce_blocks<Element, Wide, ReduceOp::Min>(operands, 1);
  } else if (reduction.op == ReduceOp::Max) {
    reduce_blocks<Element, Wide, ReduceOp::Max>(operands, 1);
  } else if (reduction.op == ReduceOp::Product) {
    reduce_blocks<Element, Wide, ReduceOp::Product>(operands, 1);
  } else if constexpr (std::is_floating_point_v<Wide>) {
    reduce_blocks<Element, Wide, ReduceOp::Mean>(operands, reduction.mean_of);
  }
}

LOCKSTEP_SIMD_CLONES void reduce_floats(const Operands& operands, Reduction reduction) {
  if (operands.result.type == ScalarType::Float) reduce_as<float>(operands, reduction);
  if (operands.result.type == ScalarType::Double) reduce_as<double>(operands, reduction);
  if (operands.result.type == ScalarType::Half) reduce_as<c10::Half, float>(operands, reduction);
  if (operands.result.type == ScalarType::BFloat16) reduce_as<c10::BFloat16, float>(operands, reduction);
}

void reduce_integers(const Operands& operands, Reduction reduction) {
  if (operands.result.type == ScalarType::Long) reduce_as<int64_t>(operands, reduction);
  if (operands.result.type == ScalarType::Int) reduce_as<int32_t>(operands, reduction);
  if (operands.result.type == ScalarType::Short) reduce_as<int16_t>(operands, reduction);
  if (operands.result.type == ScalarType::Char) reduce_as<int8_t>(operands, reduction);
  if (operands.result.type == ScalarType::Byte) reduce_as<uint8_t>(operands, reduction);
  if (operands.result.type == ScalarType::Bool) {
    const bool any = reduction.op == ReduceOp::Sum || reduction.op == ReduceOp::Max;
    reduce_as<uint8_t>(operands, {any ? ReduceOp::Max : ReduceOp::Min});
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

void reduce_into(const Buffer& result, std::span<const std::byte* const> sources, Reduction reduction,
                 std::span<std::byte* const> copies) {
  const Operands operands{result, sources, copies};
  if (is_float(result.type)) {
    reduce_floats(operands, reduction);
  } else {
    reduce_integers(operands, reduction);
  }
}

}  // namespace lockstep::detail
