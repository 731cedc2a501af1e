#include <algorithm>

#include <lockstep/core/large_tensor.h>
#include <lockstep/distributed/replicated/replicated_stores.h>

namespace lockstep::detail {
namespace {

class ResidentGradients final : public GradientStore {
 public:
  ResidentGradients(Buckets& memory, FlatMemory& flat) : GradientStore(memory) {
    for (size_t index = 0; index < memory.buckets.size(); ++index) {
      Bucket& bucket = memory.buckets[index];
      memory.set_gradients(index, flat.take(bucket, bucket.gradients_by_rank));
      memory.set_own_gradients(index, part_of(bucket.gradients, bucket.shards, memory.owners.rank()));
    }
  }

 private:
  void allocate(size_t /*bucket*/) override {}
  void let_go(size_t /*bucket*/) override {}
};

class SpareGradients final : public GradientStore {
 public:
  explicit SpareGradients(Buckets& memory) : GradientStore(memory) {
    for (size_t bucket = 0; bucket < memory.buckets.size(); ++bucket) place(bucket, {});
  }

  void adopt(size_t slot, const at::Tensor& gradient) override {
    const Slot& home = memory().slots[slot];
    const Bucket& bucket = memory().buckets[home.bucket];
    const bool fills_bucket = gradient.strides() == home.gradient.strides() && gradient.dtype() == bucket.type &&
                              !gradient.is_neg() && gradient.storage_offset() == 0 && gradient.storage().resizable() &&
                              std::cmp_equal(gradient.storage().nbytes(), bucket.bytes());
    // An addition gives both of its operands one memory.
    const auto has_it = [&](const Bucket& other) {
      return other.gradients.defined() && other.gradients.const_data_ptr() == gradient.const_data_ptr();
    };
    if (bucket.gradients.defined() || !fills_bucket || std::ranges::any_of(memory().buckets, has_it)) return;
    place(home.bucket, gradient.detach().as_strided({bucket.shards.total()}, {1}));
  }

 private:
  void allocate(size_t bucket) override {
    place(bucket, large_tensor({memory().buckets[bucket].shards.total()}, {1}, memory().buckets[bucket].type));
  }

  void let_go(size_t bucket) override { place(bucket, {}); }

  void place(size_t bucket, const at::Tensor& block) {
    editable_memory().set_gradients(bucket, block);
    editable_memory().set_own_gradients(bucket, block);
  }
};

}  // namespace

std::unique_ptr<GradientStore> make_resident_gradients(Buckets& memory, FlatMemory& flat) {
  return std::make_unique<ResidentGradients>(memory, flat);
}

std::unique_ptr<GradientStore> make_spare_gradients(Buckets& memory) {
  return std::make_unique<SpareGradients>(memory);
}

}  // namespace lockstep::detail
