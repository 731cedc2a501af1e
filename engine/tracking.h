#pragma once

#include <functional>
#include <string_view>
#include <typeinfo>

#include <lockstep/core/state_dict.h>

namespace lockstep {

/// What a checkpoint keeps of a tracked object.
enum class Tracking : uint8_t {
  /// Rank 0's state, which every rank gets back.
  Shared,

  /// Each rank's, which that rank gets back. On more ranks, the new ones keep the state that they start with. On
  /// fewer, what a rank K that is gone had saved goes to rank K modulo their number, through the object's
  /// `merge_state_dict(const StateDict&)`. Without that function the checkpoint does not fit.
  PerRank,
};

inline constexpr Tracking per_rank = Tracking::PerRank;  // NOLINT(readability-identifier-naming): as `on_rank_zero`

namespace detail {

/// What the Checkpointer knows of an object beyond its two functions.
struct TrackingDetails {
  Tracking tracking = Tracking::Shared;
  bool is_users = false;
  std::function<void(const StateDict&)> merge;

  /// Only Lockstep's own objects have it. Its state is the same on all ranks, except that some tensors are divided
  /// among them. They load tensors that are still in their files, and keep none of those.
  std::function<StateDict()> save_shares;

  template <Stateful Object>
  static TrackingDetails of(Object& object, Tracking tracking) {
    // By its dynamic type, since a user's subclass may save more.
    TrackingDetails details{tracking, !std::string_view(typeid(object).name()).starts_with("N8lockstep")};
    if constexpr (requires(const StateDict& state) { object.merge_state_dict(state); })
      details.merge = [&object](const StateDict& state) { object.merge_state_dict(state); };
    if constexpr (requires { object.detail_state_in_shares(); }) {
      if (!details.is_users && object.detail_loads_shares())
        details.save_shares = [&object] { return object.detail_state_in_shares(); };
    }
    return details;
  }
};

}  // namespace detail
}  // namespace lockstep
