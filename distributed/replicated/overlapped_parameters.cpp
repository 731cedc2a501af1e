#include <mutex>

#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/replicated/replicated_stores.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

/// A parameter's place in its bucket, to which the communication thread may still be writing.
class ArrivingStorage final : public DeferredStorage {
 public:
  explicit ArrivingStorage(const at::Tensor& place) : DeferredStorage(TensorLayout::of(place), place.device()) {
    point_into(place, 0);
  }

  /// An invalid one says that the values are there, for every stream.
  void expect(const Arrival& arrival) {
    const std::scoped_lock lock(mutex_);
    arrival_ = arrival;
  }

  void hold() override {
    std::unique_lock lock(mutex_);
    const Arrival arrival = arrival_;
    lock.unlock();
    if (arrival.valid()) arrival.get().hold_current_stream();
  }

  void release() noexcept override {}
  [[nodiscard]] bool is_resident() const override { return true; }

 private:
  std::mutex mutex_;
  Arrival arrival_;
};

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
    for (; done < deliveries.size(); ++done) deliveries[done].arrival.set_exception(std::current_exception());
    throw;
  }
}

class OverlappedParameters final : public ReplicatedParameters {
 public:
  OverlappedParameters(Buckets& memory, FlatMemory& flat) : ReplicatedParameters(memory, flat) {
    for (const Slot& slot : memory.slots) {
      storages_.push_back(c10::make_intrusive<ArrivingStorage>(slot.parameter.variable_data()));
      slot.parameter.set_data(deferred_tensor(storages_.back()));
    }
  }

  OverlappedParameters(const OverlappedParameters&) = delete;
  OverlappedParameters& operator=(const OverlappedParameters&) = delete;

  ~OverlappedParameters() override {
    try {
      await();
    } catch (...) {  // NOLINT(bugprone-empty-catch): each use of a parameter that did not come throws it too
    }
  }

  void await() override {
    if (!all_sent_.valid()) return;
    all_sent_.get().hold_current_stream();
    for (const auto& storage : storages_) storage->expect({});
    all_sent_ = {};
  }

 private:
  [[nodiscard]] Call call_for(size_t bucket) const override {
    return {.operation = Operation::AllGather, .label = Label("parameter bucket " + std::to_string(bucket))};
  }

  void all_gather(const std::vector<size_t>& buckets) override {
    const World& world = memory().world;
    const auto deliveries = std::make_shared<std::vector<Delivery>>();
    for (const size_t index : buckets) {
      const Bucket& bucket = memory().buckets[index];
      Delivery& delivery = deliveries->emplace_back(Delivery{call_for(index), bucket.parameters, bucket.shards});
      delivery.call.on_gpu = !world.device().is_cpu();
      const Arrival arrival = delivery.arrival.get_future().share();
      for (const size_t slot : bucket.slots) storages_[slot]->expect(arrival);
    }
    const auto work = [deliveries, owners = memory().owners, &executor = Dispatch::job(world).executor(),
                       device = world.device()](Group& group, const Call& /*first*/) {
      deliver(group, owners, executor, *deliveries);
      return StreamEvent(device);
    };
    all_sent_ = Dispatch::launch(world, Plan{call_for(buckets.front()), work, world.device()}).share();
  }

  std::vector<c10::intrusive_ptr<ArrivingStorage>> storages_;  ///< For each slot.
  Arrival all_sent_;
};

}  // namespace

std::unique_ptr<ParameterStore> make_overlapped_parameters(Buckets& memory, FlatMemory& flat) {
  return std::make_unique<OverlappedParameters>(memory, flat);
}

}  // namespace lockstep::detail
