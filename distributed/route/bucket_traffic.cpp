#include <lockstep/distributed/route/bucket_traffic.h>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {
namespace {

auto plan_for(const World& world, const BucketTraffic::Shipment& shipment) {
  const at::Tensor& gradients = shipment.bucket.gradients;
  const Call call =
      Call{.operation = shipment.operation, .label = Label("gradient bucket " + std::to_string(shipment.index))}.on(
          travelling_type(gradients, shipment.compression, world.size()), std::array{gradients.numel()});

  const auto work = [gradients, own = shipment.bucket.own_gradients, parts = shipment.bucket.shards,
                     owners = shipment.owners, compression = shipment.compression](Group& group, const Call& checked) {
    if (checked.operation == Operation::AllReduce) {
      const at::Tensor sent = gradients.to(checked.type);
      all_reduce_tensor(group, checked, sent);
      if (!sent.is_same(gradients)) gradients.copy_(sent);
    } else {
      group.checked_call(checked, {}, [&](Collectives& /*all*/) {
        const at::Tensor sum = owners.sum_own_part(group, checked, gradients, parts, compression);
        if (sum.dtype() != own.dtype()) own.copy_(sum);
      });
    }
    return StreamEvent(gradients.device());
  };
  return Plan{call, work, gradients.device()};
}

}  // namespace

void BucketTraffic::send_in_background(const World& world, const Shipment& shipment) {
  in_flight_.push_back(Dispatch::launch(world, plan_for(world, shipment)));
}

void BucketTraffic::send_now(const World& world, const Shipment& shipment) {
  Dispatch::run(world, plan_for(world, shipment));
}

void BucketTraffic::announce(const World& world, const Shipment& shipment) {
  const auto plan = plan_for(world, shipment);
  Dispatch::announce(world, plan.call, plan.device);
}

void BucketTraffic::join() {
  while (!in_flight_.empty()) {
    std::future<StreamEvent> last = std::move(in_flight_.back());
    in_flight_.pop_back();
    last.get().hold_current_stream();
  }
}

void BucketTraffic::abandon() noexcept {
  while (!in_flight_.empty()) {
    try {
      join();
    } catch (...) {  // NOLINT(bugprone-empty-catch): it has failed the job, so the next collective throws it too
    }
  }
}

}  // namespace lockstep::detail
