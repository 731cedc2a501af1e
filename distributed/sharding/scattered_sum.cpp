#include <lockstep/distributed/sharding/shard_server.h>
#include <lockstep/distributed/sharding/sharded_stores.h>
#include <lockstep/distributed/step/gradients_in_flight.h>

namespace lockstep::detail {
namespace {

class GradientServer final : public ShardServer {
 public:
  GradientServer(const Buckets& memory, Precision compression) : owners_(memory.owners), compression_(compression) {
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

class ScatteredSum final : public GradientSum {
 public:
  ScatteredSum(GradientStore& gradients, const ShardMath& math, Precision compression)
      : world_(gradients.memory().world),
        gradients_(gradients),
        math_(math),
        server_(std::make_shared<GradientServer>(gradients.memory(), compression)),
        server_number_(add_server(world_, server_)) {}

  Handover begin_micro_batch(const MicroBatch& micro_batch) override {
    is_in_step_ = true;
    return {micro_batch.weighting, Departure::AtOnce, /*takes_all=*/false};
  }

  void reduce(size_t bucket, bool in_background) override {
    const at::Tensor gradients = gradients_.hand_over(bucket);
    if (!gradients.defined()) return;
    in_flight_.await_all_but(1);  // Or backward could outrun the network, and fill the memory.
    const ShardRequest request{Operation::Contribute, server_number_, static_cast<int64_t>(bucket), step_};
    in_flight_.add(gradients, Dispatch::request(world_, request.call(), gradients, in_background));
  }

  /// The ranks are at one step exactly if the mean of the squares is the square of the mean.
  StepTotals finish(const StepTotals& own, std::vector<double>& counts) override {
    constexpr int64_t kModulus = 1024;  // Keeps the sums exact.
    const auto mark = static_cast<double>(step_ % kModulus);
    counts.insert(counts.end(), {mark, mark * mark});
    StepTotals totals = math_.sum_totals(own, counts);
    const double sum = counts[counts.size() - 2];
    const bool is_one_step = counts.back() * world_.size() == sum * sum;
    counts.resize(counts.size() - 2);
    in_flight_.await_all_but(0);
    meet_communication_stream(world_.device());
    if (!is_one_step) {
      step_ = world_.all_reduce(step_, ReduceOp::Max);
      fail(
          "some ranks dropped this step half way, by zero_grad() or an exception, and others did not. Sharded "
          "gradients are added up as they are made, so drop a step on every rank or on none. A rank that has no batch "
          "yet first calls accumulate({}, 0)");
    }
    ++step_;
    is_in_step_ = false;
    return totals;
  }

  void abandon() noexcept override {
    if (std::exchange(is_in_step_, false)) ++step_;
    in_flight_.abandon();
  }

 private:
  World world_;
  GradientStore& gradients_;
  const ShardMath& math_;
  std::shared_ptr<GradientServer> server_;
  int64_t server_number_;
  GradientsInFlight in_flight_;

  /// Counts steps, dropped ones too. A rank may serve a step that it has not yet begun, so each request names its own.
  int64_t step_ = 1;
  bool is_in_step_ = false;
};

}  // namespace

std::unique_ptr<GradientSum> make_scattered_sum(GradientStore& gradients, const ShardMath& math,
                                                Precision compression) {
  return std::make_unique<ScatteredSum>(gradients, math, compression);
}

}  // namespace lockstep::detail
