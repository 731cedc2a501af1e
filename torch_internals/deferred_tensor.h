#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

// Tensors whose values are not here yet: sharded parameters, weights that are still in their file, and parameters that
// another thread is receiving. They and their views carry a dispatch key, whose fallback holds their storages around
// each call.

namespace lockstep::detail {

/// This rank's elements of a tensor that is divided among ranks.
struct Share {
  int64_t start = 0;  ///< In the order of the tensor's memory.
  at::Tensor values;  ///< Flat, and perhaps empty.

  bool is_repeat = false;     ///< Whether a lower rank has the same elements.
  bool is_parameter = false;  ///< A job that shards those has no memory to spare.
};

/// A dense tensor without its values.
struct TensorLayout {
  at::ScalarType type = at::kFloat;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  static TensorLayout of(const at::Tensor& tensor);
  static TensorLayout contiguous(at::ScalarType type, at::IntArrayRef sizes);

  [[nodiscard]] int64_t numel() const { return c10::multiply_integers(sizes); }
  bool operator==(const TensorLayout&) const = default;
};

class DeferredStorage : public c10::StorageImpl {
 public:
  DeferredStorage(TensorLayout layout, at::Device device);

  [[nodiscard]] const TensorLayout& layout() const { return layout_; }

  /// It has memory from `hold` until `release`. They nest, and any thread may call them.
  virtual void hold() = 0;
  virtual void release() noexcept = 0;

  /// Whether it always has its memory, and `hold` only waits for the values.
  [[nodiscard]] virtual bool is_resident() const { return false; }

  /// Called while it is held, after an operator has written to it.
  virtual void keep_edit();

  /// Fills the flat `destination` with the elements from `start` on, if that takes less than holding them all.
  virtual bool read(int64_t start, const at::Tensor& destination) const;

  /// Copies a float32 `view` of it to a 16-bit `destination`, if that takes less than holding it.
  virtual bool copy_rounded(const at::Tensor& /*view*/, const at::Tensor& /*destination*/) { return false; }

  [[nodiscard]] virtual std::optional<Share> share() const { return std::nullopt; }

  /// A collective, after which no rank is still to read the old values of this one's shares.
  virtual void await_readers() const {}

  /// Runs what writes to `share()`.
  virtual void edit_share(const std::function<void()>& edit) { edit(); }

  /// Gives it the memory at that byte of `block`, which it keeps alive.
  void point_into(const at::Tensor& block, int64_t offset);
  void drop_memory() noexcept;

 private:
  TensorLayout layout_;
};

/// The tensor that covers `storage`.
at::Tensor deferred_tensor(c10::intrusive_ptr<DeferredStorage> storage);

/// A read-only tensor whose values `load` makes whenever they are needed, with that layout. `read` is as the storage's.
at::Tensor loaded_on_use(TensorLayout layout, at::Device device, std::function<at::Tensor()> load,
                         std::function<void(int64_t start, const at::Tensor& destination)> read = {});

/// A tensor of which this rank has its `share`, and can get no more. Checkpoints take those.
at::Tensor share_only(TensorLayout layout, Share share);

/// Null for a tensor that has memory: an ordinary one, or a resident one.
DeferredStorage* deferred_storage_of(const at::Tensor& tensor);

/// For code that reads the memory of a tensor itself. Makes what follows wait for the values of a resident one, and
/// throws if they will never come.
void await_arrival(const at::Tensor& tensor);

/// Where a tensor starts: null and its address, or for one without memory its storage and its byte in that.
std::pair<const void*, uintptr_t> place_of(const at::Tensor& tensor);

/// Nothing unless the tensor is divided among ranks, and is no mere view of such a one.
std::optional<Share> share_of(const at::Tensor& tensor);

/// Fills a share of a tensor of that layout from `whole`, of which it reads as little as it can. Call it even for an
/// empty share, since loading `whole` may be a collective.
void fill_share(const Share& share, const TensorLayout& layout, const at::Tensor& whole);

/// The tensor itself, or a copy if it is deferred.
at::Tensor with_memory(const at::Tensor& tensor);

/// While it lives, the tensors that it has been given have their values.
class HeldStorages {
 public:
  HeldStorages() = default;
  HeldStorages(const HeldStorages&) = delete;
  HeldStorages& operator=(const HeldStorages&) = delete;
  ~HeldStorages();

  void add(const at::Tensor& tensor);

 private:
  c10::SmallVector<c10::intrusive_ptr<DeferredStorage>, 4> storages_;
};

}  // namespace lockstep::detail
