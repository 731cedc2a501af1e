#include <lockstep/core/sharding.h>

#include <algorithm>
#include <array>

#include <lockstep/core/error.h>

namespace lockstep {
namespace {

constexpr auto kShardingNames = std::to_array<std::string_view>({"optimizer", "gradients", "parameters"});

}  // namespace

std::string_view to_string(Sharding sharding) {
  return kShardingNames.at(static_cast<size_t>(sharding));
}

Sharding parse_sharding(std::string_view name) {
  return static_cast<Sharding>(detail::index_of_choice("sharding", name, kShardingNames));
}

namespace detail {

void ModelMemory::add_trainable(int64_t real_numbers, int64_t element_bytes, int64_t state_tensors) {
  constexpr int64_t kFloatBytes = 4;
  const auto count = static_cast<double>(real_numbers);
  const int64_t tensors = state_tensors + (element_bytes < kFloatBytes ? 1 : 0);
  parameters += count * static_cast<double>(element_bytes);
  gradients += count * static_cast<double>(element_bytes);
  state += count * static_cast<double>(tensors * std::max(element_bytes, kFloatBytes));
}

ModelMemory ModelMemory::for_each_of(int64_t ranks, Sharding sharding) const {
  const auto divided_from = [&](Sharding least, double bytes) {
    return sharding >= least ? bytes / static_cast<double>(ranks) : bytes;
  };
  return {divided_from(Sharding::Parameters, parameters), divided_from(Sharding::Gradients, gradients),
          divided_from(Sharding::Optimizer, state)};
}

}  // namespace detail
}  // namespace lockstep
