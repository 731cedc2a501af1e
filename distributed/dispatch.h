#pragma once

#include <memory>
#include <utility>

#include <lockstep/distributed/job.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// A checked call, and the `work(Group&, const Call&)` that carries it out.
template <class Work>
struct Plan {
  Call call;
  Work work;
};

template <class Work>
Plan(Call, Work) -> Plan<Work>;

/// The library's way from a World to its gate. The scope is checked here, on the thread that makes the call.
struct Dispatch {
  static World world_of(const std::shared_ptr<Job>& job) { return {job, job->everyone()}; }
  static Job& job(const World& world) { return *world.job_; }
  static const Group& group(const World& world) { return *world.group_; }

  template <class Work>
  static auto run(const World& world, Plan<Work> plan) {
    admit(world, plan.call);
    return world.job_->executor().run([&] { return plan.work(*world.group_, plan.call); });
  }

  /// Runs `body(Collectives&)` behind the gate.
  template <class Body>
  static void pass(const World& world, const Call& call, const Body& body) {
    run(world, Plan{call, [&](Group& group, const Call& checked) { group.pass(checked, {}, body); }});
  }

  /// The work must own what it uses, and hold no World, whose last copy must not die on the communication thread.
  template <class Work>
  static auto submit(const World& world, Plan<Work> plan) {
    admit(world, plan.call);
    return world.job_->executor().submit(
        [group = world.group_, owned = std::move(plan)]() mutable { return owned.work(*group, owned.call); });
  }

 private:
  static void admit(const World& world, Call& call) {
    if (call.label.text().empty()) call.label = world.label_;
    NarrowScope::check(*world.group_, call);
  }
};

/// Throws unless `root` is a rank of `world`.
void check_root(const World& world, int root);

/// Throws unless elements of `type` can be combined by `op`.
void check_reduction(c10::ScalarType type, ReduceOp op);

/// The memory of a contiguous CPU tensor.
inline Buffer buffer_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.numel(), tensor.scalar_type()};
}

}  // namespace lockstep::detail
