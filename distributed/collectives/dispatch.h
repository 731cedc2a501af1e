#pragma once

#include <memory>
#include <utility>

#include <lockstep/core/stream.h>
#include <lockstep/core/trace.h>
#include <lockstep/distributed/backends/tensor_collectives.h>
#include <lockstep/distributed/startup/job.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// Ready when a collective has written its result, or on a GPU when that has been queued.
using Arrival = std::shared_future<StreamEvent>;

/// A checked call, and the `work(Group&, const Call&)` that carries it out.
template <class Work>
struct Plan {
  Call call;
  Work work;

  /// Where its tensors are. On a GPU the work follows all that the caller has queued: on the communication stream, or
  /// for a lone rank on the caller's.
  c10::Device device = c10::kCPU;
};

template <class Work, class... Device>
Plan(Call, Work, Device...) -> Plan<Work>;

/// The library's way from a World to its Group. The scope is checked here, on the thread that makes the call.
struct Dispatch {
  static World world_of(const std::shared_ptr<Job>& job) { return {job, job->everyone()}; }
  static Job& job(const World& world) { return *world.job_; }
  static const Group& group(const World& world) { return *world.group_; }
  static const std::shared_ptr<Group>& shared_group(const World& world) { return world.group_; }

  /// On a GPU, it is the caller's stream that waits for the work, and not the caller.
  template <class Work>
  static auto run(const World& world, Plan<Work> plan) {
    admit(world, plan.call, plan.device);
    const Span span(SpanKind::Collective, [&] { return plan.call.describe(); });
    return world.job_->executor().run(
        [&] {
          const OnSideStream aside(world.size() > 1 ? plan.device : c10::kCPU, SideStream::Communication);
          return plan.work(*world.group_, plan.call);
        },
        world.group_.get());
  }

  /// See `Group::announce`. It first waits for the asynchronous calls, whose gates could otherwise carry it.
  static void announce(const World& world, Call later, c10::Device device) {
    admit(world, later, device);
    world.job_->executor().run([&] { world.group_->announce(later); });
  }

  /// For sends and receives, which any code may make.
  static void pass_messages(const World& world, std::optional<Group::Message> outgoing,
                            std::optional<Group::Message> incoming);

  /// Runs `body(Collectives&)` as a checked call.
  template <class Body>
  static void checked_call(const World& world, const Call& call, const Body& body) {
    run(world, Plan{call, [&](Group& group, const Call& checked) { group.checked_call(checked, {}, body); }});
  }

  /// See RequestHandler. What follows the result, on the host and on the current stream, follows the request.
  static Arrival request(const World& world, const Call& request, const at::Tensor& own, bool in_background);

  /// Runs the work on the communication thread. On a GPU, the result is there once the work is queued.
  ///
  /// The work must own what it uses, and hold no World, whose last copy must not die on the communication thread.
  template <class Work>
  static auto launch(const World& world, Plan<Work> plan) {
    admit(world, plan.call, plan.device);
    const StreamEvent ready(plan.device);
    return world.job_->executor().submit([group = world.group_, owned = std::move(plan), ready]() mutable {
      use_device(owned.device);
      const OnStream aside(side_stream(owned.device, SideStream::Communication));
      ready.hold_current_stream();
      const Span span(SpanKind::Background, [&] { return owned.call.describe(); });
      return owned.work(*group, owned.call);
    });
  }

  /// As `launch`, but the result is there only once the GPU has done the work, so that any stream may use it.
  template <class Work>
  static auto submit(const World& world, Plan<Work> plan) {
    const c10::Device device = plan.device;
    auto whole = [work = std::move(plan.work), device](Group& group, const Call& call) mutable {
      if constexpr (std::is_void_v<decltype(work(group, call))>) {
        work(group, call);
        group.await(device);
      } else {
        auto result = work(group, call);
        group.await(device);
        return result;
      }
    };
    return launch(world, Plan{plan.call, std::move(whole), device});
  }

 private:
  static void admit(const World& world, Call& call, c10::Device device);
};

/// Throws unless `root` is a rank of `world`.
void check_root(const World& world, int root);

/// Throws unless elements of `type` can be combined by `op`.
void check_reduction(c10::ScalarType type, ReduceOp op);

/// In place on a contiguous tensor, as a checked call. A small one on the CPU travels with the call itself.
void all_reduce_tensor(Group& group, const Call& call, const at::Tensor& tensor);

}  // namespace lockstep::detail
