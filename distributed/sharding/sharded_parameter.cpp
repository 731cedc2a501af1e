#include <lockstep/distributed/sharding/sharded_parameter.h>

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <lockstep/core/error.h>
#include <lockstep/distributed/parallel/replica_check.h>

namespace lockstep::detail {
namespace {

class ShardedStorage final : public DeferredStorage {
 public:
  explicit ShardedStorage(ShardedPlace place)
      : DeferredStorage(place.layout, place.share.values.device()), place_(std::move(place)) {
    place_.shards->add_member(parcel(), *this, place_.offset);
  }

  ShardedStorage(const ShardedStorage&) = delete;
  ShardedStorage& operator=(const ShardedStorage&) = delete;
  ~ShardedStorage() override { leave(); }

  /// LibTorch calls this instead of the destructor while there are weak pointers.
  void release_resources() override {
    leave();
    DeferredStorage::release_resources();
  }

  void hold() override { place_.shards->hold(parcel()); }
  void release() noexcept override { place_.shards->release(parcel()); }

  bool copy_rounded(const at::Tensor& view, const at::Tensor& destination) override {
    ParameterShards& shards = *place_.shards;
    if (!place_.bucket || layout().type != at::kFloat || shards.is_in_use(parcel())) return false;
    const size_t rounded = ParameterServer::parcel_of(*place_.bucket, destination.scalar_type());
    const at::Tensor whole = shards.hold(rounded);
    const auto let_go = c10::make_scope_exit([&] { shards.release(rounded); });
    const int64_t start = place_.offset / view.element_size() + view.storage_offset();
    destination.copy_(whole.as_strided(view.sizes(), view.strides(), start));
    return true;
  }

  void keep_edit() override {
    const c10::InferenceMode ordinary(false);
    const at::Tensor& own = place_.share.values;
    const at::Tensor edited =
        at::from_blob(mutable_data(), {layout().numel()}, [](void* /*data*/) {}, own.options(), device());
    const at::Tensor first = edited.clone();
    try {
      editors().broadcast(first);
      check_alike(edited, first);
    } catch (...) {
      place_.shards->spoil(parcel());
      throw;
    }
    edited.copy_(first);
    own.copy_(first.narrow(0, place_.share.start, own.numel()));
    meet_communication_stream(device());
    if (!place_.bucket) return;
    for (const at::ScalarType type : {at::kBFloat16, at::kHalf})
      place_.shards->spoil(ParameterServer::parcel_of(*place_.bucket, type));
  }

  [[nodiscard]] std::optional<Share> share() const override { return place_.share; }
  void await_readers() const override { editors().barrier(); }
  void edit_share(const std::function<void()>& edit) override { place_.shards->edit(edit); }

 private:
  [[nodiscard]] size_t parcel() const {
    return place_.bucket ? ParameterServer::parcel_of(*place_.bucket) : ParameterServer::kVectors;
  }

  [[nodiscard]] World editors() const { return place_.shards->world().labelled("an edit of sharded parameters"); }

  void check_alike(const at::Tensor& edited, const at::Tensor& first) const {
    if (place_.takes_first_edit) return;
    const World ranks = editors();
    const bool is_alike = at::isIntegralType(layout().type, /*includeBool=*/true)
                              ? edited.equal(first)
                              : !differs_past_rounding(edited, first);
    const int dissenter = ranks.all_reduce(is_alike ? ranks.size() : ranks.rank(), ReduceOp::Min);
    if (dissenter == ranks.size()) return;
    fail("the sharded parameter ", quote(place_.name), " was edited in one way on rank 0 and in another on rank ",
         dissenter, ", and has kept its values. Edit it alike on all ranks, and not in a forward pass as Embedding's ",
         "max_norm does. Give it random values before the model is wrapped");
  }

  void leave() {
    if (const auto shards = std::exchange(place_.shards, nullptr)) shards->remove_member(parcel(), *this);
    place_.share.values.reset();
  }

  ShardedPlace place_;
};

}  // namespace

at::Tensor sharded_parameter(ShardedPlace place) {
  return deferred_tensor(c10::make_intrusive<ShardedStorage>(std::move(place)));
}

}  // namespace lockstep::detail
