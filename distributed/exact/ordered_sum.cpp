#include <lockstep/distributed/exact/ordered_sum.h>

#include <lockstep/distributed/arithmetic/host_loops.h>
#include <lockstep/distributed/exact/exact_math.h>
#include <lockstep/distributed/exact/piece.h>
#include <lockstep/distributed/step/gradients_in_flight.h>

namespace lockstep::detail {
namespace {

/// A row for each rank, with its values of this rank's part.
at::Tensor terms_of_own_part(Group& group, const Call& call, const at::Tensor& whole, const Partition& parts) {
  if (group.size() == 1) return whole.unsqueeze(0);
  at::Tensor terms = whole.new_empty({group.size(), parts.length(group.rank())});
  const auto by_sender = [&](int receiver) {
    return Partition::of_lengths(std::vector(group.size(), parts.length(receiver)));
  };
  if (whole.is_cpu() && !(group.uses_shared_memory() && group.layout().node_count() == 1)) {
    group.network().all_to_all(buffer_of(whole), parts, buffer_of(terms), by_sender(group.rank()), parts.longest());
    return terms;
  }
  for (int root = 0; root < group.size(); ++root) {
    if (parts.length(root) == 0) continue;
    group.tensor_collectives_for(call).gather(part_of(whole, parts, root),
                                              root == group.rank() ? terms.view(-1) : whole.new_empty({0}),
                                              by_sender(root), root);
  }
  return terms;
}

class OrderedSum final : public GradientSum {
 public:
  OrderedSum(GradientStore& gradients, const ShardMath& math, Precision compression, size_t most_in_flight)
      : memory_(gradients.memory()),
        world_(memory_.world),
        gradients_(gradients),
        math_(math),
        compression_(compression),
        most_in_flight_(most_in_flight) {
    for (const Bucket& bucket : memory_.buckets) {
      const Partition parts = sums_are_shards() ? bucket.shards : Partition::even(bucket.shards.total(), world_.size());
      const at::ScalarType type = moment_type(bucket.type);
      // Shards that lie apart from the memory which backward fills can hold the sums themselves.
      const bool sums_in_place = sums_are_shards() && !bucket.gradients.defined() && type == bucket.type;
      sums_.push_back({parts, sums_in_place ? bucket.own_gradients
                                            : bucket.own_gradients.new_empty({parts.length(world_.rank())}, type)});
    }
  }

  /// A micro-batch's place in the sums must not depend on the rank count.
  void check(bool has_weight, bool is_last) override {
    if (InPiece::current() == nullptr) {
      if (!has_weight) return;
      fail(
          "in exact mode, each loss must be that of one piece. Use supervised_trainer, or call accumulate() within the "
          "for_each of a DataLoader's in_pieces(), and backward({}, 0) after it");
    }
    if (is_last) fail("in exact mode, a piece calls accumulate(). End the step with backward({}, 0), after all pieces");
    if (InPiece::current()->group != &Dispatch::group(world_))
      fail("in exact mode, a model and its DataLoader need the same World");
    if (std::exchange(latest_piece_, InPiece::count()) == InPiece::count())
      fail("in exact mode, a piece calls a model's accumulate() only once. Add up its losses first");
  }

  Handover begin_micro_batch(const MicroBatch& micro_batch) override {
    if (!std::exchange(is_in_step_, true)) {
      for (const Sum& sum : sums_) sum.own.zero_();
      round_ = 0;
      weight_ = weighted_loss_ = {};
    }
    const bool is_piece = InPiece::current() != nullptr;
    return {micro_batch.weighting, is_piece ? Departure::InOrder : Departure::AfterBackward, is_piece};
  }

  void reduce(size_t bucket, bool in_background) override {
    const Bucket& source = memory_.buckets[bucket];
    at::Tensor gradients = gradients_.hand_over(bucket);
    if (!gradients.defined()) gradients = source.own_gradients.new_zeros({source.shards.total()});
    in_flight_.await_all_but(most_in_flight_);

    const Call call{.operation = Operation::ReduceScatter,
                    .label = Label(concat("bucket ", bucket, " in round ", round_))};
    const auto work = [gradients, sum = sums_[bucket]](Group& group, const Call& checked) {
      group.checked_call(checked, {}, [&](Collectives& /*all*/) {
        const at::Tensor terms = terms_of_own_part(group, checked, gradients.to(checked.type), sum.parts);
        for (int rank = 0; rank < group.size(); ++rank) sum.own.add_(terms[rank]);
      });
      return StreamEvent(gradients.device());
    };
    // A lone rank rounds to the compressed type too.
    const Plan plan{call.on(travelling_type(source.type, compression_), std::array{gradients.numel()}), work,
                    gradients.device()};
    in_flight_.send(world_, plan, gradients, in_background);
  }

  void end_micro_batch(const StepTotals& totals) override {
    if (InPiece::current() == nullptr) return;
    in_flight_.await_all_but(0);
    ++round_;
    weight_.add(totals.weight.value());
    weighted_loss_.add(totals.weighted_loss.value());
  }

  StepTotals finish(const StepTotals& /*own*/, std::vector<double>& counts) override {
    static_cast<void>(math_.sum_totals({}, counts));
    const std::vector<double> totals = sums_over_ranks(world_.labelled("the step's totals"), {weight_, weighted_loss_});
    for (size_t bucket = 0; bucket < sums_.size(); ++bucket) hand_to_owners(sums_[bucket], memory_.buckets[bucket]);
    is_in_step_ = false;
    return {totals[0], totals[1]};
  }

  void abandon() noexcept override {
    is_in_step_ = false;
    in_flight_.abandon();
  }

 private:
  /// One bucket's, divided among all ranks, also where shards are repeated on each node.
  struct Sum {
    Partition parts;
    at::Tensor own;  ///< At least float32.
  };

  [[nodiscard]] bool sums_are_shards() const { return memory_.owners.size() == world_.size(); }

  void hand_to_owners(const Sum& sum, const Bucket& bucket) const {
    if (sums_are_shards()) {
      bucket.own_gradients.copy_(sum.own);
      return;
    }
    const at::Tensor whole = bucket.own_gradients.new_empty({sum.parts.total()});
    part_of(whole, sum.parts, world_.rank()).copy_(sum.own);
    const auto work = [&](Group& group, const Call& call) {
      group.checked_tensor_call(call, {}, [&](TensorCollectives& all) { all.all_gather(whole, sum.parts); });
    };
    const Call call{.operation = Operation::AllGather, .label = Label("the sums for each node")};
    Dispatch::run(world_, Plan{call, work, whole.device()});
    bucket.own_gradients.copy_(part_of(whole, bucket.shards, memory_.owners.rank()));
  }

  const Buckets& memory_;
  const World& world_;
  GradientStore& gradients_;
  const ShardMath& math_;
  Precision compression_;
  size_t most_in_flight_;
  std::vector<Sum> sums_;
  GradientsInFlight in_flight_;
  uint64_t latest_piece_ = 0;

  // Of the present step.
  bool is_in_step_ = false;
  int64_t round_ = 0;
  ExactSum weight_;
  ExactSum weighted_loss_;
};

}  // namespace

std::unique_ptr<GradientSum> make_ordered_sum(GradientStore& gradients, const ShardMath& math, Precision compression,
                                              size_t most_in_flight) {
  return std::make_unique<OrderedSum>(gradients, math, compression, most_in_flight);
}

}  // namespace lockstep::detail
