#pragma once

#include <concepts>
#include <functional>
#include <type_traits>
#include <typeinfo>

#include <lockstep/distributed/optim/optimizer.h>
#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/formats/state_dict.h>

namespace lockstep {

class DataParallelBase;

/// What a checkpoint keeps of a tracked object.
enum class Tracking : uint8_t {
  /// Rank 0's state, which every rank gets back. If an object of yours turns out to differ, each rank gets its own
  /// entries back. New ranks then get rank 0's, and fewer ranks merge as below.
  Shared,

  /// Each rank's, which that rank gets back. On more ranks, the new ones keep the state that they start with. On
  /// fewer, what a rank K that is gone had saved goes to rank K modulo their number, through the object's
  /// `merge_state_dict(const StateDict&)`. Without that function the checkpoint does not fit.
  PerRank,
};

inline constexpr Tracking per_rank = Tracking::PerRank;  // NOLINT(readability-identifier-naming): as `on_rank_zero`

namespace detail {

/// Whether Lockstep declares the type, and not a program.
bool is_library_type(const std::type_info& type);

/// A call of it compiles only if one class declares all three.
template <class Owner>
void declared_together(std::function<StateDict()> (Owner::*)() const, StateDict (Owner::*)() const,
                       void (Owner::*)(const StateDict&));

/// An optimizer's functions are virtual, and its shares pass through them. Another class's subclass may hide them.
template <class Object>
concept SavesShares = std::derived_from<Object, Optimizer> || requires {
  declared_together(&Object::detail_sharded_saver, &Object::state_dict, &Object::load_state_dict);
};

/// What the Checkpointer knows of an object beyond its two functions.
struct TrackingDetails {
  /// Sharded for a shared object whose `detail_sharded_saver` gives a function.
  PartKind placement = PartKind::Replicated;

  /// Whether it is shared, and has a program's code in it. Lockstep's own objects see to their ranks themselves.
  bool may_differ = false;
  std::function<void(const StateDict&)> merge;

  /// That function, which Lockstep's models, optimizers and averages have. It leaves the tensors that are divided among
  /// the ranks as they are. Such an object loads its tensors while they are still in their files, and keeps none.
  std::function<StateDict()> save_shares;

  // The object, if it is one of these. They are part of the job's identity.
  const DataParallelBase* model = nullptr;
  const Optimizer* optimizer = nullptr;

  template <Stateful Object>
  static TrackingDetails of(Object& object, Tracking tracking) {
    TrackingDetails details;
    if constexpr (std::is_convertible_v<Object*, const DataParallelBase*>) details.model = &object;
    if constexpr (std::derived_from<Object, Optimizer>) details.optimizer = &object;
    if constexpr (requires(const StateDict& state) { object.merge_state_dict(state); })
      details.merge = [&object](const StateDict& state) { object.merge_state_dict(state); };
    if (tracking == Tracking::PerRank) {
      details.placement = PartKind::PerRank;
      return details;
    }
    if constexpr (SavesShares<Object>) details.save_shares = object.detail_sharded_saver();
    if (details.save_shares) details.placement = PartKind::Sharded;
    const bool is_unchanged_subclass = details.save_shares && details.optimizer == nullptr;
    details.may_differ = !is_unchanged_subclass && !is_library_type(typeid(object));
    return details;
  }
};

}  // namespace detail
}  // namespace lockstep
