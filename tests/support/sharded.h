#pragma once

#include <array>

#include <lockstep/core/blocks.h>
#include <lockstep/lockstep.h>
#include <lockstep/models/recompute.h>

#include "rms_prop.h"
#include "support/models.h"

namespace lockstep::testing {

inline constexpr std::array kShardings{Sharding::Optimizer, Sharding::Gradients, Sharding::Parameters};

/// Blocks between a tied matrix, with a frozen bias, a channels-last kernel and a parameter that it never uses.
struct Tower : torch::nn::Module {
  static constexpr int64_t kWidth = 13;
  static constexpr int64_t kBlocks = 6;

  explicit Tower(at::ScalarType type = at::kFloat) {
    uint64_t seed = 0;
    const auto values = [&](at::IntArrayRef shape) { return seeded(shape, ++seed, type) / 3; };
    tied = register_parameter("embedding", values({Net::kInputs, kWidth}));
    frozen = register_parameter("frozen", values({kWidth}), /*requires_grad=*/false);
    kernel = register_parameter("kernel", values({kWidth, kWidth, 2, 3}).contiguous(at::MemoryFormat::ChannelsLast));
    register_parameter("unused", values({5}));
    for (int64_t index = 0; index < kBlocks; ++index) {
      const auto block = register_module(std::to_string(index),
                                         module_of({{"weight", values({kWidth, kWidth})}, {"bias", values({kWidth})}}));
      block_built(block);
      blocks.push_back(block->parameters());
    }
    register_parameter("head", tied);
  }

  /// It leaves out the block `skipped`.
  [[nodiscard]] at::Tensor forward(const at::Tensor& inputs, int64_t skipped = -1) const {
    at::Tensor states = inputs.to(tied.dtype()).matmul(tied).add(frozen).matmul(kernel.mean({2, 3}));
    for (int64_t index = 0; index < kBlocks; ++index) {
      const auto run = [&block = blocks[index]](const at::Tensor& x) {
        return x + at::linear(x, block[0], block[1]).tanh();
      };
      if (index != skipped) states = recomputes ? recompute(run, states) : run(states);
    }
    return states.matmul(tied.t());
  }

  at::Tensor tied, frozen, kernel;
  std::vector<std::vector<at::Tensor>> blocks;
  bool recomputes = false;
};

inline DataParallel<Tower> sharded_tower(DataParallelOptions options, at::ScalarType type = at::kFloat,
                                         const World& ranks = world()) {
  options.bucket_bytes = 512;
  return {ranks, [type] { return Tower(type); }, options};
}

template <std::derived_from<Tower> Model>
std::unique_ptr<Optimizer> tower_optimizer(std::string_view kind, const DataParallel<Model>& model) {
  if (kind == "muon") return std::make_unique<Muon>(model, std::vector{model->blocks[1][0], model->kernel});
  if (kind == "rule") return std::make_unique<ShardedOptimizer<RmsProp>>(model, RmsProp{.lr = 0.001});
  if (kind == "sgd") return std::make_unique<SGD>(model, SGDOptions{.lr = 0.02, .momentum = 0.9});
  return std::make_unique<AdamW>(model, AdamWOptions{.lr = 0.003});
}

/// Its last batch leaves all ranks but one without rows.
inline DataLoader<Batch> tower_batches(const World& ranks = world()) {
  return {ranks, TensorDataset(seeded({19, Net::kInputs}, 1), at::arange(19).remainder(3)), {.global_batch_size = 6}};
}

inline TensorMap copies_of(TensorMap tensors) {
  for (auto& [name, tensor] : tensors) tensor = tensor.detach().clone();
  return tensors;
}

inline void expect_same_tensors(const TensorMap& actual, const TensorMap& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected) EXPECT_TRUE(close(actual.at(name), tensor, tolerance)) << name;
}

inline bool has_equal_nodes() {
  return world().all_reduce(world().local_size() * world().node_count() == world().size(), ReduceOp::Min);
}

/// Every way to shard on these ranks.
inline std::vector<DataParallelOptions> sharding_choices() {
  std::vector<DataParallelOptions> choices;
  const bool can_repeat = world().node_count() > 1 && has_equal_nodes();
  for (const Sharding sharding : kShardings) {
    choices.push_back({.sharding = sharding});
    if (can_repeat) choices.push_back({.sharding = sharding, .shard_within_node = true});
  }
  return choices;
}

inline std::string name_of(const DataParallelOptions& options) {
  return detail::concat("sharded ", to_string(options.sharding), options.shard_within_node ? " within the node" : "");
}

}  // namespace lockstep::testing
