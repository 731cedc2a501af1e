#include <lockstep/distributed/sharding/sharded_stores.h>

#include <lockstep/distributed/sharding/shard_buckets.h>
#include <lockstep/distributed/step/updater.h>

namespace lockstep::detail {
namespace {

class ShardedParameters final : public ParameterStore {
 public:
  ShardedParameters(Buckets& memory, bool gathers_ahead)
      : memory_(memory), shards_(shard_buckets(memory, memory.world.device(), {.gathers_ahead = gathers_ahead})) {}

  void publish(const ShardUpdate& update, const Arithmetic& arithmetic) override {
    shards_->edit([&] {
      const std::vector<at::Tensor> whole = gather_on_owners(memory_, update, &Slot::own_parameter);
      arithmetic(whole);
      if (update.has_owners()) return_from_owners(update.by_rule, whole);
    });
  }

 private:
  void return_from_owners(const std::vector<RuleShard>& shards, const std::vector<at::Tensor>& updated) const {
    const int rank = memory_.owners.rank();
    memory_.exchange(Operation::Scatter, kUpdatedParameters, [&](TensorCollectives& ranks) {
      for (size_t i = 0; i < shards.size(); ++i) {
        const Slot& slot = memory_.slots[shards[i].slot];
        if (!shards[i].owner || slot.length == 0) continue;
        const at::Tensor whole = shards[i].owner == rank ? updated[i] : updated[i].new_empty({slot.length});
        ranks.broadcast(whole, *shards[i].owner);
        slot.own_parameter.copy_(part_of(whole, slot.shards, rank));
      }
    });
  }

  const Buckets& memory_;
  std::shared_ptr<ParameterShards> shards_;
};

class TransientGradients final : public GradientStore {
 public:
  explicit TransientGradients(Buckets& memory) : GradientStore(memory) {
    for (size_t index = 0; index < memory.buckets.size(); ++index) {
      const at::Tensor& like = memory.buckets[index].own_parameters;
      memory.set_gradients(index, {});
      memory.set_own_gradients(index, like.new_zeros(like.sizes()));
    }
  }

  void all_gather(const char* reader) override {
    for (size_t index = 0; index < memory().buckets.size(); ++index) {
      acquire(index);
      own_part_of_whole(memory().buckets[index]).copy_(memory().buckets[index].own_gradients);
    }
    GradientStore::all_gather(reader);
  }

 private:
  void allocate(size_t index) override {
    const Bucket& bucket = memory().buckets[index];
    editable_memory().set_gradients(index, bucket.own_gradients.new_empty({bucket.shards.total()}));
  }

  void let_go(size_t bucket) override { editable_memory().set_gradients(bucket, {}); }

  void keep_own_shards() const override {
    for (const Bucket& bucket : memory().buckets) bucket.own_gradients.copy_(own_part_of_whole(bucket));
  }

  [[nodiscard]] at::Tensor own_part_of_whole(const Bucket& bucket) const {
    return part_of(bucket.gradients, bucket.shards, memory().owners.rank());
  }
};

}  // namespace

std::unique_ptr<ParameterStore> make_sharded_parameters(Buckets& memory, bool gathers_ahead) {
  return std::make_unique<ShardedParameters>(memory, gathers_ahead);
}

std::unique_ptr<GradientStore> make_transient_gradients(Buckets& memory) {
  return std::make_unique<TransientGradients>(memory);
}

}  // namespace lockstep::detail
