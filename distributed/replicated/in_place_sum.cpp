#include <lockstep/distributed/replicated/in_place_sum.h>

namespace lockstep::detail {
namespace {

/// It follows what is now on the current stream.
auto reduction_of(const Buckets& memory, size_t index, Operation operation, Precision compression) {
  const Bucket& bucket = memory.buckets[index];
  const Call call{.operation = operation, .label = Label("gradient bucket " + std::to_string(index))};
  const auto work = [gradients = bucket.gradients, own = bucket.own_gradients, parts = bucket.shards,
                     owners = memory.owners, compression](Group& group, const Call& checked) {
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
  return Plan{call.on(travelling_type(bucket.type, compression), std::array{bucket.shards.total()}), work,
              memory.world.device()};
}

}  // namespace

void InPlaceSum::reduce(size_t bucket, bool in_background) {
  if (bucket + 1 == memory_.buckets.size()) {
    last_bucket_ = bucket;
  } else {
    in_flight_.send(memory_.world, reduction_of(memory_, bucket, operation_, compression_), {}, in_background);
  }
}

StepTotals InPlaceSum::finish(const StepTotals& own, std::vector<double>& counts) {
  if (!last_bucket_) return math_.sum_totals(own, counts);
  const auto last = reduction_of(memory_, std::exchange(last_bucket_, {}).value(), operation_, compression_);
  Dispatch::announce(memory_.world, last.call, last.device);
  StepTotals totals = math_.sum_totals(own, counts);
  Dispatch::run(memory_.world, last);
  in_flight_.await_all_but(0);
  return totals;
}

void InPlaceSum::abandon() noexcept {
  last_bucket_.reset();
  in_flight_.abandon();
}

}  // namespace lockstep::detail
