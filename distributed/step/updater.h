#pragma once

#include <functional>
#include <optional>

#include <lockstep/distributed/arithmetic/shard_math.h>
#include <lockstep/distributed/step/gradient_sum.h>
#include <lockstep/distributed/step/parameter_store.h>

namespace lockstep::detail {

/// Carries out an optimizer's step: each element is updated on one rank, and the ParameterStore publishes the result.
class Updater {
 public:
  Updater(const Buckets& memory, ParameterStore& parameters, GradientSum& sum, const ShardMath& math)
      : memory_(memory), parameters_(parameters), sum_(sum), math_(math) {}
  virtual ~Updater() = default;

  /// A collective.
  virtual void update(const ShardUpdate& update, StepScale& scale);

 protected:
  [[nodiscard]] const Buckets& memory() const { return memory_; }

  /// Waits for all ranks, and runs `then` if they have the same fingerprint. Otherwise it throws on all of them.
  /// It is also the gate of the `next` call.
  void agree_on(const ShardUpdate& update, const std::function<void(Collectives&)>& then,
                const std::optional<Call>& next = {}) const;

 private:
  const Buckets& memory_;
  ParameterStore& parameters_;
  GradientSum& sum_;
  const ShardMath& math_;
};

/// For each of the update's `by_rule` with an owner, all the ranks' `own` elements on that rank, and an empty tensor on
/// the others. A collective, if there is any.
std::vector<at::Tensor> gather_on_owners(const Buckets& memory, const ShardUpdate& update, at::Tensor Slot::* own);

}  // namespace lockstep::detail
