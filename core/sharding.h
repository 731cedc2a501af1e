#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

/// What each rank keeps only its share of. Each choice includes those before it.
enum class Sharding : uint8_t { Optimizer, Gradients, Parameters };

/// "optimizer", "gradients" or "parameters".
std::string_view to_string(Sharding sharding);
Sharding parse_sharding(std::string_view name);

namespace detail {

/// The memory that training keeps between steps, in bytes.
struct ModelMemory {
  double parameters = 0;
  double gradients = 0;
  double state = 0;  ///< The optimizer's.

  /// Adds a trainable parameter, with so many state tensors in at least float32, and any master weights.
  void add_trainable(int64_t real_numbers, int64_t element_bytes, int64_t state_tensors);

  /// What each of so many ranks has of it.
  [[nodiscard]] ModelMemory for_each_of(int64_t ranks, Sharding sharding) const;
  [[nodiscard]] double total() const { return parameters + gradients + state; }
};

}  // namespace detail
}  // namespace lockstep
