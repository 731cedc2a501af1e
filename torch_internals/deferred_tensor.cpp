#include <lockstep/torch_internals/deferred_tensor.h>

#include <mutex>

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/util/strides.h>

#include <lockstep/core/error.h>
#include <lockstep/torch_internals/deferred_dispatch.h>

namespace lockstep::detail {
namespace {

/// Makes `data_ptr` throw, rather than give null. LibTorch 2.11 cannot undo that, so there only
/// `data_ptr<T>` throws, in LibTorch's own words.
void guard_address([[maybe_unused]] auto& storage, [[maybe_unused]] bool is_absent) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    if (!is_absent) return storage.clear_data_ptr_access_error_msg_();
    storage.release_data_and_set_meta_custom_data_ptr_error_msg_(
        "this tensor is sharded, and has memory only while an operator uses it. To read that memory, clone the tensor "
        "or hold a lockstep::GatheredParameters. To save a model, use lockstep::save_weights");
  }
}

class LoadedStorage final : public DeferredStorage {
 public:
  LoadedStorage(TensorLayout layout, at::Device device, std::function<at::Tensor()> load,
                std::function<void(int64_t, const at::Tensor&)> read)
      : DeferredStorage(std::move(layout), device), load_(std::move(load)), read_(std::move(read)) {}

  void hold() override {
    const std::scoped_lock lock(mutex_);
    if (holds_ == 0) point_into(load_(), 0);
    ++holds_;
  }

  void release() noexcept override {
    const std::scoped_lock lock(mutex_);
    if (--holds_ == 0) drop_memory();
  }

  bool read(int64_t start, const at::Tensor& destination) const override {
    if (read_) read_(start, destination);
    return static_cast<bool>(read_);
  }

 private:
  std::function<at::Tensor()> load_;
  std::function<void(int64_t, const at::Tensor&)> read_;
  std::mutex mutex_;
  int holds_ = 0;
};

class ShareOnlyStorage final : public DeferredStorage {
 public:
  ShareOnlyStorage(TensorLayout layout, Share share)
      : DeferredStorage(std::move(layout), share.values.device()), share_(std::move(share)) {}

  void hold() override {
    fail("this rank has only its share of that state, which a Checkpointer can save if the engine tracks its owner");
  }

  void release() noexcept override {}
  [[nodiscard]] std::optional<Share> share() const override { return share_; }

 private:
  Share share_;
};

DeferredStorage* storage_to_hold(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kDeferredKey)) return nullptr;
  return dynamic_cast<DeferredStorage*>(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

DeferredStorage* storage_covered_by(const at::Tensor& tensor) {
  DeferredStorage* const storage = deferred_storage_of(tensor);
  const bool covers =
      storage != nullptr && !tensor.is_conj() && !tensor.is_neg() && storage->layout() == TensorLayout::of(tensor);
  return covers ? storage : nullptr;
}

}  // namespace

TensorLayout TensorLayout::of(const at::Tensor& tensor) {
  return {tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec()};
}

TensorLayout TensorLayout::contiguous(at::ScalarType type, at::IntArrayRef sizes) {
  const auto strides = c10::contiguous_strides(sizes);
  return {type, sizes.vec(), {strides.begin(), strides.end()}};
}

DeferredStorage::DeferredStorage(TensorLayout layout, at::Device device)
    : StorageImpl(use_byte_size_t(), layout.numel() * static_cast<int64_t>(c10::elementSize(layout.type)),
                  at::DataPtr(nullptr, device), /*allocator=*/nullptr, /*resizable=*/false),
      layout_(std::move(layout)) {
  guard_address(*this, true);
}

void DeferredStorage::keep_edit() {
  fail("this tensor is read-only. Change a clone of it");
}

bool DeferredStorage::read(int64_t start, const at::Tensor& destination) const {
  const std::optional<Share> own = share();
  if (!own || own->start != start || own->values.numel() != destination.numel()) return false;
  destination.copy_(own->values);
  return true;
}

void DeferredStorage::point_into(const at::Tensor& block, int64_t offset) {
  void* const start = static_cast<std::byte*>(block.data_ptr()) + offset;
  set_data_ptr_noswap(c10::InefficientStdFunctionContext::makeDataPtr(start, [block](void*) {}, device()));
  guard_address(*this, false);
}

void DeferredStorage::drop_memory() noexcept {
  set_data_ptr_noswap(at::DataPtr(nullptr, device()));
  guard_address(*this, true);
}

at::Tensor deferred_tensor(c10::intrusive_ptr<DeferredStorage> storage) {
  const TensorLayout& layout = storage->layout();
  const c10::DispatchKey backend = at::device(storage->device()).dtype(layout.type).computeDispatchKey();
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(std::move(storage)),
                                                         c10::DispatchKeySet({backend, deferred_key()}),
                                                         c10::scalarTypeToTypeMeta(layout.type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides);
  return tensor;
}

at::Tensor loaded_on_use(TensorLayout layout, at::Device device, std::function<at::Tensor()> load,
                         std::function<void(int64_t start, const at::Tensor& destination)> read) {
  return deferred_tensor(
      c10::make_intrusive<LoadedStorage>(std::move(layout), device, std::move(load), std::move(read)));
}

at::Tensor share_only(TensorLayout layout, Share share) {
  return deferred_tensor(c10::make_intrusive<ShareOnlyStorage>(std::move(layout), std::move(share)));
}

DeferredStorage* deferred_storage_of(const at::Tensor& tensor) {
  DeferredStorage* const storage = storage_to_hold(tensor);
  return storage != nullptr && !storage->is_resident() ? storage : nullptr;
}

void await_arrival(const at::Tensor& tensor) {
  if (deferred_storage_of(tensor) == nullptr) HeldStorages().add(tensor);
}

std::pair<const void*, uintptr_t> place_of(const at::Tensor& tensor) {
  if (const void* storage = deferred_storage_of(tensor))
    return {storage, tensor.storage_offset() * tensor.element_size()};
  return {nullptr, reinterpret_cast<uintptr_t>(tensor.const_data_ptr())};
}

std::optional<Share> share_of(const at::Tensor& tensor) {
  const DeferredStorage* const storage = storage_covered_by(tensor);
  return storage != nullptr ? storage->share() : std::nullopt;
}

void fill_share(const Share& share, const TensorLayout& layout, const at::Tensor& whole) {
  const c10::NoGradGuard no_grad;
  const DeferredStorage* const storage = storage_covered_by(whole);
  if (storage != nullptr && storage->layout() == layout && storage->read(share.start, share.values)) return;
  if (deferred_storage_of(whole) == nullptr && share.values.numel() == 0) return;
  at::Tensor ordered = with_memory(whole);
  if (TensorLayout::of(ordered) != layout)
    ordered = at::empty({layout.numel()}, layout.type).as_strided(layout.sizes, layout.strides).copy_(ordered);
  share.values.copy_(ordered.as_strided({layout.numel()}, {1}).narrow(0, share.start, share.values.numel()));
}

at::Tensor with_memory(const at::Tensor& tensor) {
  return deferred_storage_of(tensor) == nullptr ? tensor : tensor.detach().clone();
}

HeldStorages::~HeldStorages() {
  for (const auto& storage : storages_) storage->release();
}

void HeldStorages::add(const at::Tensor& tensor) {
  DeferredStorage* const storage = storage_to_hold(tensor);
  if (storage == nullptr) return;
  storage->hold();
  storages_.push_back(c10::intrusive_ptr<DeferredStorage>::reclaim_copy(storage));
}

}  // namespace lockstep::detail
