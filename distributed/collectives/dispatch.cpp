#include <lockstep/distributed/collectives/dispatch.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/collectives/shared_tensor.h>

namespace lockstep::detail {

void Dispatch::admit(const World& world, Call& call, c10::Device device) {
  if (call.label.text().empty()) call.label = world.label_;
  call.on_gpu = !device.is_cpu();
  NarrowScope::check(*world.group_, call);
  if (call.on_gpu && world.backend() == Backend::Nccl && device != world.device()) {
    fail(call.describe(), " was given a tensor on ", device, ", but NCCL connects this rank's ", world.device(),
         ". Move the tensor there, or to the CPU");
  }
}

Arrival Dispatch::request(const World& world, const Call& request, const at::Tensor& own, bool in_background) {
  const auto work = [own](Group& group, const Call& call) {
    group.request(call, own);
    return StreamEvent(own.device());
  };
  Plan plan{request, work, own.device()};
  if (in_background) return launch(world, plan).share();
  admit(world, plan.call, plan.device);
  const Span span(SpanKind::Collective, [&] { return plan.call.describe(); });
  std::promise<StreamEvent> done;
  // It names no group, since it must not overtake: the other ranks' next call may be another.
  done.set_value(world.job_->executor().run([&] { return work(*world.group_, plan.call); }));
  return done.get_future().share();
}

void Dispatch::pass_messages(const World& world, std::optional<Group::Message> outgoing,
                             std::optional<Group::Message> incoming) {
  if (outgoing) outgoing->call.label = world.label_;
  if (incoming) incoming->call.label = world.label_;
  const Span span(SpanKind::Collective, [&] { return (incoming ? incoming : outgoing).value().call.describe(); });
  world.job_->executor().run([&] { world.group_->pass_messages(outgoing, incoming); });
}

void check_root(const World& world, int root) {
  if (root < 0 || root >= world.size()) fail("there is no rank ", root, " in a world of ", world.size(), " ranks");
}

void check_reduction(c10::ScalarType type, ReduceOp op) {
  if (!can_reduce(type, op)) {
    fail("cannot take the ", to_string(op), " of ", type_name(type),
         " values across ranks. Convert them to floating point");
  }
}

void all_reduce_tensor(Group& group, const Call& call, const at::Tensor& tensor) {
  if (tensor.is_cpu()) {
    all_reduce_on_host(group, call, tensor);
  } else {
    group.checked_tensor_call(
        call, {}, [&](TensorCollectives& ranks) { ranks.all_reduce(tensor, {call.reduce_op, group.size()}); });
  }
}

}  // namespace lockstep::detail
