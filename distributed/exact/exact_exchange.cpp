#include <lockstep/distributed/exact/exact_exchange.h>

#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/exact/exact_math.h>
#include <lockstep/distributed/route/host_loops.h>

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

}  // namespace

ExactExchange::ExactExchange(World world, const Buckets& memory, GradientStore& gradients, const ShardMath& math,
                             const DataParallelOptions& options)
    : ShardExchange(std::move(world), memory, math, options), gradients_(gradients), compression_(options.compression) {
  const int ranks = this->world().size();
  const bool has_own_shards = memory.owners.size() == ranks;
  for (const Bucket& bucket : memory.buckets) {
    const Partition parts = has_own_shards ? bucket.shards : Partition::even(bucket.shards.total(), ranks);
    const at::ScalarType type = moment_type(bucket.type);
    const bool sums_in_place = has_own_shards && memory.shards_gradients && type == bucket.type;
    sums_.push_back({parts, sums_in_place
                                ? bucket.own_gradients
                                : bucket.own_gradients.new_empty({parts.length(this->world().rank())}, type)});
  }
}

ExactExchange::~ExactExchange() {
  abandon();
}

ShardExchange::MicroBatchPlan ExactExchange::begin_micro_batch(const Weighting& weighting, Reach /*reach*/,
                                                               bool /*is_whole_step*/) {
  if (!std::exchange(is_in_step_, true)) {
    for (const Sum& sum : sums_) sum.own.zero_();
    round_ = 0;
    weight_ = weighted_loss_ = {};
  }
  return {weighting, Departure::InOrder};
}

void ExactExchange::reduce(size_t bucket, Reach /*reach*/, bool in_background) {
  const Bucket& source = memory().buckets[bucket];
  at::Tensor gradients = gradients_.hand_over(bucket);
  if (!gradients.defined()) gradients = source.own_gradients.new_zeros({source.shards.total()});
  if (memory().shards_gradients)
    in_flight_.await_all_but(1);  // Or backward could outrun the network, and fill the memory.

  // A lone rank rounds to the compressed type too.
  const at::ScalarType sent_type = source.type == at::kFloat ? scalar_type(compression_) : source.type;
  const Call call{.operation = Operation::ReduceScatter,
                  .label = Label(concat("bucket ", bucket, " in round ", round_))};
  const auto work = [gradients, sum = sums_[bucket]](Group& group, const Call& checked) {
    group.checked_call(checked, {}, [&](Collectives& /*all*/) {
      const at::Tensor terms = terms_of_own_part(group, checked, gradients.to(checked.type), sum.parts);
      for (int rank = 0; rank < group.size(); ++rank) sum.own.add_(terms[rank]);
    });
    return StreamEvent(gradients.device());
  };
  const Plan plan{call.on(sent_type, std::array{gradients.numel()}), work, gradients.device()};
  if (in_background) {
    in_flight_.add(gradients, Dispatch::launch(world(), plan));
  } else {
    Dispatch::run(world(), plan);
  }
}

void ExactExchange::end_piece(const StepTotals& totals) {
  in_flight_.await_all_but(0);
  ++round_;
  weight_.add(totals.weight.value());
  weighted_loss_.add(totals.weighted_loss.value());
}

StepTotals ExactExchange::finish_reductions(const StepTotals& /*own*/, Reach reach, std::vector<double>& counts) {
  static_cast<void>(ShardExchange::finish_reductions({}, reach, counts));
  const std::vector<double> totals = sums_over_ranks(world().labelled("the step's totals"), {weight_, weighted_loss_});
  hand_sums_to_owners();
  is_in_step_ = false;
  if (reach == Reach::EveryRank) all_gather_gradients("the end of backward");
  return {totals[0], totals[1]};
}

void ExactExchange::hand_sums_to_owners() {
  for (size_t index = 0; index < sums_.size(); ++index) {
    const Bucket& bucket = memory().buckets[index];
    const Sum& sum = sums_[index];
    if (memory().owners.size() == world().size()) {
      bucket.own_gradients.copy_(sum.own);
      continue;
    }
    const at::Tensor whole = bucket.own_gradients.new_empty({sum.parts.total()});
    part_of(whole, sum.parts, world().rank()).copy_(sum.own);
    const auto work = [&](Group& group, const Call& call) {
      group.checked_tensor_call(call, {}, [&](TensorCollectives& all) { all.all_gather(whole, sum.parts); });
    };
    Dispatch::run(world(), Plan{Call{.operation = Operation::AllGather, .label = Label("the sums for each node")}, work,
                                whole.device()});
    bucket.own_gradients.copy_(part_of(whole, bucket.shards, memory().owners.rank()));
  }
}

void ExactExchange::abandon() noexcept {
  ShardExchange::abandon();
  is_in_step_ = false;
  in_flight_.abandon();
}

void ExactExchange::all_gather_gradients(const char* reader) {
  if (memory().shards_gradients) gradients_.spread_own_shards();
  ShardExchange::all_gather_gradients(reader);
}

}  // namespace lockstep::detail
