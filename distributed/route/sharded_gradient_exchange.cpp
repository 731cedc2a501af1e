#include <lockstep/distributed/route/sharded_gradient_exchange.h>

#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/sharding/stream_order.h>

namespace lockstep::detail {

class ShardedGradientExchange::Server final : public ShardServer {
 public:
  Server(const Buckets& memory, Precision compression) : owners_(memory.owners), compression_(compression) {
    for (const Bucket& bucket : memory.buckets) sums_.push_back({bucket.own_gradients, bucket.shards});
  }

  void serve(Group& group, const Call& call, const at::Tensor& given) override {
    const ShardRequest request = ShardRequest::of(call);
    Sum& sum = sums_.at(request.bucket);
    use_device(sum.own.device());
    const OnSideStream aside(sum.own.device(), SideStream::Communication);
    const at::Tensor gradients = given.defined() ? given : sum.own.new_zeros({sum.parts.total()});
    const at::Tensor own = owners_.sum_own_part(group, call, gradients, sum.parts, compression_);
    if (request.step < sum.step) return;  // It is being dropped.
    std::exchange(sum.step, request.step) == request.step ? sum.own.add_(own) : sum.own.copy_(own);
  }

 private:
  struct Sum {
    at::Tensor own;
    Partition parts;
    int64_t step = 0;
  };

  ShardOwners owners_;
  Precision compression_;
  std::vector<Sum> sums_;
};

ShardedGradientExchange::ShardedGradientExchange(World world, const Buckets& memory, GradientStore& gradients,
                                                 const ShardMath& math, const DataParallelOptions& options)
    : ShardExchange(std::move(world), memory, math, options),
      gradients_(gradients),
      server_(std::make_shared<Server>(memory, options.compression)),
      server_number_(Dispatch::add_server(this->world(), server_)) {}

ShardedGradientExchange::~ShardedGradientExchange() {
  abandon();
}

ShardExchange::MicroBatchPlan ShardedGradientExchange::begin_micro_batch(const Weighting& weighting, Reach /*reach*/,
                                                                         bool /*is_whole_step*/) {
  is_in_step_ = true;
  return {weighting, Departure::AtOnce};
}

void ShardedGradientExchange::reduce(size_t bucket, Reach /*reach*/, bool in_background) {
  const at::Tensor gradients = gradients_.hand_over(bucket);
  if (!gradients.defined()) return;
  in_flight_.await_all_but(1);  // Or backward could outrun the network, and fill the memory.
  const ShardRequest request{Operation::Contribute, server_number_, static_cast<int64_t>(bucket), step_};
  in_flight_.add(gradients, Dispatch::request(world(), request, gradients, in_background));
}

/// The ranks are at one step exactly if the mean of the squares is the square of the mean.
StepTotals ShardedGradientExchange::finish_reductions(const StepTotals& own, Reach reach, std::vector<double>& counts) {
  constexpr int64_t kModulus = 1024;  // Keeps the sums exact.
  const auto mark = static_cast<double>(step_ % kModulus);
  counts.insert(counts.end(), {mark, mark * mark});
  StepTotals totals = ShardExchange::finish_reductions(own, reach, counts);
  const double sum = counts[counts.size() - 2];
  const bool is_one_step = counts.back() * world().size() == sum * sum;
  counts.resize(counts.size() - 2);
  in_flight_.await_all_but(0);
  meet_communication_stream(world().device());
  if (!is_one_step) {
    step_ = world().all_reduce(step_, ReduceOp::Max);
    fail(
        "some ranks dropped this step half way, by zero_grad() or an exception, and others did not. Sharded gradients "
        "are added up as they are made, so drop a step on every rank or on none. A rank that has no batch yet first "
        "calls accumulate({}, 0)");
  }
  ++step_;
  is_in_step_ = false;
  if (reach == Reach::EveryRank) all_gather_gradients("the end of backward");
  return totals;
}

void ShardedGradientExchange::abandon() noexcept {
  ShardExchange::abandon();
  if (std::exchange(is_in_step_, false)) ++step_;
  in_flight_.abandon();
}

void ShardedGradientExchange::all_gather_gradients(const char* reader) {
  gradients_.spread_own_shards();
  ShardExchange::all_gather_gradients(reader);
}

}  // namespace lockstep::detail
