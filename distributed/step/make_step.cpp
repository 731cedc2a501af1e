#include <lockstep/distributed/step/make_step.h>

#include <cmath>

#include <lockstep/distributed/exact/exact_math.h>
#include <lockstep/distributed/exact/ordered_sum.h>
#include <lockstep/distributed/exact/piece_buffers.h>
#include <lockstep/distributed/parallel/dropout_seeds.h>
#include <lockstep/distributed/parallel/model_check.h>
#include <lockstep/distributed/replicated/in_place_sum.h>
#include <lockstep/distributed/replicated/replicated_stores.h>
#include <lockstep/distributed/replicated/single_pass.h>
#include <lockstep/distributed/sharding/sharded_model.h>
#include <lockstep/distributed/sharding/sharded_stores.h>
#include <lockstep/distributed/startup/overrides.h>
#include <lockstep/torch_internals/gradient_hooks.h>

namespace lockstep::detail {
namespace {

/// The options as they apply in a world. A lone rank has nobody to divide anything with.
struct StepChoices {
  StepChoices(const World& world, const DataParallelOptions& options)
      : is_alone(world.size() == 1),
        is_exact(world.exact().has_value()),
        uses_own_loops(world.device().is_cpu() && !Overrides().updates_through_aten),
        sharding(is_alone ? Sharding::Optimizer : options.sharding),
        // A GPU's fastest matrix kernels need the larger alignment, and NCCL needs equal shards.
        layout{options.bucket_bytes, uses_own_loops ? static_cast<int64_t>(kCacheLine) : 256,
               /*equal_shards=*/!uses_own_loops, options.channels_last} {}

  bool is_alone;
  bool is_exact;
  bool uses_own_loops;  ///< Otherwise only ATen's operators touch the memory.
  Sharding sharding;
  BucketLayout layout;
};

std::vector<NamedTensor> trainable_parameters(const ModuleAccess& module) {
  std::vector<NamedTensor> parameters = without_repeats(module.parameters());
  std::erase_if(parameters, [](const NamedTensor& entry) { return !entry.tensor.requires_grad(); });
  for (const auto& [name, tensor] : parameters) {
    if (listener_of(tensor) != nullptr)
      fail(quote(name), " already belongs to another DataParallel. Wrap each parameter once");
  }
  return parameters;
}

/// Returns whether the ranks can address each other's buckets.
bool choose_stores(StepParts& parts, const World& world, ModuleAccess& module, const DataParallelOptions& options,
                   const StepChoices& choices) {
  const ShardOwners owners(world, options.shard_within_node);
  if (choices.sharding == Sharding::Parameters) {
    move_sharded_model(world, owners, choices.layout, module, options.overlap);
    parts.memory = std::make_unique<Buckets>(world, owners, trainable_parameters(module), choices.layout);
    parts.parameters = make_sharded_parameters(*parts.memory, options.overlap);
    parts.gradients = make_transient_gradients(*parts.memory);
    return false;
  }

  move_model(module, world.device());
  const std::vector<NamedTensor> parameters = trainable_parameters(module);
  size_t bytes = 0;
  for (const NamedTensor& parameter : parameters) bytes += parameter.tensor.nbytes();
  const bool is_plain = choices.uses_own_loops && !choices.is_exact && choices.sharding == Sharding::Optimizer;
  // Less than two buckets' worth stays in the cache if it stays in place.
  const bool spares = is_plain && choices.is_alone && std::cmp_greater_equal(bytes / 2, options.bucket_bytes);
  const bool is_resident = !spares && choices.sharding == Sharding::Optimizer;
  BucketLayout layout = choices.layout;
  if (spares) layout.bucket_bytes = 1;

  Buckets& memory = *(parts.memory = std::make_unique<Buckets>(world, owners, parameters, layout));
  FlatMemory flat(memory, is_resident ? 2 : 1, /*tries_to_share=*/is_plain && !choices.is_alone);
  parts.parameters = options.overlap_parameters && !choices.is_alone
                         ? make_overlapped_parameters(memory, flat)
                         : std::make_unique<ReplicatedParameters>(memory, flat);
  parts.gradients = is_resident ? make_resident_gradients(memory, flat)
                    : spares    ? make_spare_gradients(memory)
                                : make_transient_gradients(memory);
  return flat.is_shared();
}

void choose_arithmetic(StepParts& parts, const StepChoices& choices) {
  GradientStore& gradients = *parts.gradients;
  parts.writer = choices.uses_own_loops ? make_direct_writer(gradients) : make_batched_writer(gradients);
  parts.math = choices.uses_own_loops ? std::make_unique<ShardMath>(gradients) : make_aten_math(gradients);
  if (choices.is_exact) parts.math = make_exact_math(std::move(parts.math), gradients);
}

void choose_sum_and_updater(StepParts& parts, Precision compression, const StepChoices& choices, bool is_shared) {
  const Buckets& memory = *parts.memory;
  const ShardMath& math = *parts.math;
  const bool shards_gradients = choices.sharding != Sharding::Optimizer;
  if (choices.is_exact) {
    // Transient buckets would fill the memory if backward outran the network.
    parts.sum = make_ordered_sum(*parts.gradients, math, compression, shards_gradients ? 1 : memory.buckets.size());
  } else if (shards_gradients) {
    parts.sum = make_scattered_sum(*parts.gradients, math, compression);
  } else if (choices.is_alone && memory.world.device().is_cpu()) {  // A GPU is watched through its collectives.
    parts.sum = std::make_unique<LoneSum>(math, Departure::AfterBackward);
    parts.whole_sum = std::make_unique<LoneSum>(math, Departure::InOrder);
  } else {
    if (choices.is_alone) compression = Precision::Float32;
    parts.whole_sum = std::make_unique<InPlaceSum>(memory, math, compression, Operation::AllReduce);
    if (is_shared) {
      auto sum = std::make_unique<SharedMemorySum>(memory, math);
      parts.updater = std::make_unique<SinglePassUpdater>(memory, *parts.parameters, *sum, math);
      parts.sum = std::move(sum);
      return;
    }
    parts.sum = std::make_unique<InPlaceSum>(memory, math, compression, Operation::ReduceScatter);
  }
  parts.updater = std::make_unique<Updater>(memory, *parts.parameters, *parts.sum, math);
}

/// Sums over a step's samples would overflow float16. They are then counted in the weight of the ranks' first
/// micro-batches, or of exact mode's first piece, which is the same on any rank count. A power of two rounds nothing.
std::function<DeviceScalar(const DeviceScalar&)> choose_unit(const Buckets& memory, const DataParallelOptions& options,
                                                             const StepChoices& choices) {
  const bool sums_in_float16 =
      options.compression == Precision::Float16 || std::ranges::count(memory.buckets, at::kHalf, &Bucket::type) > 0;
  if (!sums_in_float16 || options.nominal_weight != 1)
    return [unit = options.nominal_weight](const DeviceScalar& /*first_weight*/) { return unit; };
  return [&world = memory.world, counts = !choices.is_exact || memory.world.rank() == 0](const DeviceScalar& weight) {
    const DeviceScalar sum = sum_weights(world, counts ? weight : 0);
    const DeviceScalar total = sum.where(sum.is_above(0), 1);
    if (total.is_known()) return DeviceScalar(std::ldexp(1.0, std::ilogb(total.value())));
    return total / DeviceScalar::pending(std::get<0>(total.tensor(world.device()).frexp()).mul(2));
  };
}

/// The refusals hold for a lone rank too, so that a program which works there also works on more.
StepTerms choose_terms(const Buckets& memory, const DataParallelOptions& options, const StepChoices& choices) {
  StepTerms terms{choose_unit(memory, options, choices), choices.is_alone, options.overlap,
                  /*keeps_rules_uncut=*/choices.is_exact};
  const bool asks_for_shards = options.sharding != Sharding::Optimizer;
  if (asks_for_shards) {
    terms.refusal_of_torch_optim = concat(
        "an optimizer of torch::optim needs whole gradients and state on every rank, so it does not go with sharded ",
        to_string(options.sharding), ". Use one of Lockstep's, or write its rule for ShardedOptimizer");
  }
  if (asks_for_shards || choices.is_exact) {
    terms.refusal_to_clear_early =
        concat("an optimizer's zero_grad() cannot clear ", choices.is_exact ? "exact mode's" : "sharded",
               " gradients between accumulate() and backward(). Call the model's, on every rank");
  }
  return terms;
}

}  // namespace

std::shared_ptr<Step> make_step(const World& world, const std::shared_ptr<ModuleAccess>& module,
                                const DataParallelOptions& options) {
  const StepChoices choices(world, options);
  if (choices.is_exact && options.holds_collectives) {
    fail(
        "exact mode does not go with synchronised batch norms or with holds_collectives, which join the samples of as "
        "many pieces as there are ranks. A plain batch norm is exact, and takes the statistics of its piece");
  }
  check_same_model(world, *module, options);

  StepParts parts;
  const bool is_shared = choose_stores(parts, world, *module, options, choices);
  choose_arithmetic(parts, choices);
  choose_sum_and_updater(parts, options.compression, choices, is_shared);
  StepTerms terms = choose_terms(*parts.memory, options, choices);
  auto step = std::make_shared<Step>(module, options, std::move(parts), std::move(terms));
  choices.is_exact ? PieceBuffers::add_model(step, module) : separate_dropout_seeds(world);
  return step;
}

void build_in_blocks(const World& world, const DataParallelOptions& options, const std::function<void()>& build) {
  const StepChoices choices(world, options);
  if (choices.sharding != Sharding::Parameters) return build();
  build_sharded_model(world, ShardOwners(world, options.shard_within_node), choices.layout, build);
}

}  // namespace lockstep::detail
