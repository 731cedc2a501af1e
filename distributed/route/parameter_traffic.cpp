#include <lockstep/distributed/route/parameter_traffic.h>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {
namespace {

struct Delivery {
  Call call;
  at::Tensor parameters;
  Partition shards;
  std::promise<StreamEvent> arrival;
};

/// An iteration's small collectives would otherwise wait for all parameters, and so would the next forward pass. If
/// every rank has one waiting, it goes first. This exchange is also the gate of the `next` call.
bool give_way_if_awaited(Group& group, Executor& executor, const Call& next) {
  struct Vote {
    bool is_awaited;
    void take_in(const Vote& higher) { is_awaited = is_awaited && higher.is_awaited; }
  } vote{executor.is_awaited_by(&group)};
  group.announce(next);
  group.checked_call({.label = next.label}, merging(vote), [](Collectives& /*ranks*/) {});
  if (vote.is_awaited) executor.give_way();
  return vote.is_awaited;
}

/// The votes grow rarer while nothing waits.
void deliver(Group& group, const ShardOwners& owners, Executor& executor, std::vector<Delivery>& deliveries) {
  size_t done = 0;
  try {
    for (size_t stretch = 1; done < deliveries.size();) {
      const Call& call = deliveries[done].call;
      if (done > 0) stretch = give_way_if_awaited(group, executor, call) ? 1 : 2 * stretch;
      group.checked_call(call, {}, [&](Collectives& /*all*/) {
        for (const size_t end = std::min(done + stretch, deliveries.size()); done < end; ++done) {
          Delivery& delivery = deliveries[done];
          owners.collectives(group, call).all_gather(delivery.parameters, delivery.shards);
          delivery.arrival.set_value(StreamEvent(delivery.parameters.device()));
        }
      });
    }
  } catch (...) {
    for (; done < deliveries.size(); ++done) {
      // An operator cannot be made to throw, and must not take half-updated values for good ones.
      if (deliveries[done].parameters.is_cpu()) deliveries[done].parameters.fill_(NAN);
      deliveries[done].arrival.set_exception(std::current_exception());
    }
    throw;
  }
}

}  // namespace

ParameterTraffic::~ParameterTraffic() {
  try {
    join();
  } catch (...) {  // It has failed the job, so the next collective throws it too.
    forget();
  }
}

Call ParameterTraffic::call_for(size_t bucket) {
  return {.operation = Operation::AllGather, .label = Label("parameter bucket " + std::to_string(bucket))};
}

void ParameterTraffic::send(const World& world, const std::vector<size_t>& buckets) {
  const auto deliveries = std::make_shared<std::vector<Delivery>>();
  std::vector<Arrival> arrivals;
  for (const size_t index : buckets) {
    const Bucket& bucket = memory_.buckets[index];
    Delivery& delivery = deliveries->emplace_back(Delivery{call_for(index), bucket.parameters, bucket.shards});
    delivery.call.on_gpu = !world.device().is_cpu();
    arrivals.push_back(delivery.arrival.get_future().share());
  }
  const auto work = [deliveries, owners = memory_.owners, &executor = Dispatch::job(world).executor(),
                     device = world.device()](Group& group, const Call& /*first*/) {
    deliver(group, owners, executor, *deliveries);
    return StreamEvent(device);
  };
  all_sent_ = Dispatch::launch(world, Plan{call_for(buckets.front()), work, world.device()}).share();
  for (size_t i = 0; i < buckets.size(); ++i) {
    for (const size_t slot : memory_.buckets[buckets[i]].slots) {
      expect_arrival(expected_.emplace_back(memory_.slots[slot].parameter.storage()), arrivals[i]);
    }
  }
}

void ParameterTraffic::join() {
  if (!all_sent_.valid()) return;
  all_sent_.get().hold_current_stream();
  forget();
}

void ParameterTraffic::forget() {
  for (const c10::Storage& storage : std::exchange(expected_, {})) forget_arrival(storage);
  all_sent_ = {};
}

}  // namespace lockstep::detail
