#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <c10/core/ScalarType.h>

#include <lockstep/distributed/options.h>

namespace lockstep::detail {

enum class Operation : uint8_t {
  Barrier,
  AllReduce,
  Broadcast,
  AllGather,
  Reduce,
  ReduceScatter,
  Gather,
  Scatter,
  Split,
  Update,
  Finish,
  AllToAll,
  Fetch,
  Contribute,
  Send,
  Receive
};

/// What a collective is for, cut to a size that ranks can exchange with every call.
class Label {
 public:
  Label() = default;
  explicit Label(std::string_view text) { text.copy(text_.data(), text_.size() - 1); }

  [[nodiscard]] std::string_view text() const { return text_.data(); }
  bool operator==(const Label&) const = default;

 private:
  std::array<char, 40> text_{};
};

/// All that the ranks of a group must agree on before a collective moves data. It travels as raw bytes.
struct Call {
  static constexpr int64_t kAnyLength = -1;

  Operation operation = Operation::Barrier;
  ReduceOp reduce_op = ReduceOp::Sum;
  c10::ScalarType type = c10::ScalarType::Undefined;
  uint8_t dimensions = 0;
  int32_t root = -1;
  Label label;
  std::array<int64_t, 4> leading_shape{};
  uint32_t trailing_shape_hash = 0;
  bool on_gpu = false;
  uint64_t sequence = 0;  ///< Counts the group's collectives from 1. `Group` sets it.

  /// This call with a type and shape. With `any_length`, ranks may differ in the first dimension.
  [[nodiscard]] Call on(c10::ScalarType element_type, std::span<const int64_t> shape, bool any_length = false) const;

  /// Such as "all_reduce(sum, float32[3, 4]) for gradients".
  [[nodiscard]] std::string describe() const;

  /// Whether a rank may make it alone. See RequestHandler.
  [[nodiscard]] bool is_request() const { return operation == Operation::Fetch || operation == Operation::Contribute; }

  /// Of all but `sequence`. Never 0.
  [[nodiscard]] uint64_t hash() const;

  bool operator==(const Call&) const = default;
};

}  // namespace lockstep::detail
