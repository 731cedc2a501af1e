#include <lockstep/models/recompute.h>

#include <list>
#include <mutex>

#include <ATen/autocast_mode.h>

#include <lockstep/core/autocast.h>
#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/torch_internals/saved_tensor_hooks.h>
#include <lockstep/torch_internals/surroundings.h>
#include <lockstep/torch_internals/tensors.h>
#include <lockstep/torch_internals/thread_state.h>

namespace lockstep::detail {
namespace {

/// Ends a second run. It is no std::exception, so that the block's own handlers pass over it.
struct HasAllTensors {};

Precision autocast_precision(c10::DeviceType type) {
  if (!at::autocast::is_autocast_enabled(type)) return Precision::Float32;
  return at::autocast::get_autocast_dtype(type) == at::kHalf ? Precision::Float16 : Precision::BFloat16;
}

/// One call of `recompute`, for as long as its graph lives.
class RecomputedBlock {
 public:
  explicit RecomputedBlock(std::function<void()> again) : again_(std::move(again)) {}

  Surroundings& surroundings() { return surroundings_; }

  size_t add(const at::Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    saved_.push_back({tensor.scalar_type(), tensor.sizes().vec()});
    saved_.back().keep(tensor);
    return saved_.size() - 1;
  }

  /// Until now a backward pass within the block could use them.
  void drop_tensors() {
    const std::scoped_lock lock(mutex_);
    for (Saved& saved : saved_) saved.tensor.reset();
    for (const at::Device device : surroundings_.devices())
      autocasts_.emplace_back(device, autocast_precision(device.type()));
  }

  void forget(size_t index) {
    const std::scoped_lock lock(mutex_);
    saved_[index] = {.is_needed = false};
  }

  at::Tensor tensor(size_t index) {
    const std::scoped_lock lock(mutex_);
    if (!saved_[index].tensor.defined()) run_again();
    const Saved& saved = saved_[index];
    if (!saved.tensor.defined()) fail_on_second_run("saved fewer tensors for backward");
    if (version_of(saved.tensor) != saved.version) {
      fail("a recomputed block changes a tensor of ", describe(saved.tensor),
           " in place, although backward needs its earlier values");
    }
    return saved.tensor;
  }

 private:
  struct Saved {
    at::ScalarType type = at::kFloat;
    std::vector<int64_t> sizes;
    at::Tensor tensor;
    int64_t version = 0;
    bool is_needed = true;

    void keep(const at::Tensor& values) {
      tensor = values.tensor_data();  // Without its history, which would own this.
      version = version_of(tensor);
    }
  };

  template <class... Parts>
  [[noreturn]] static void fail_on_second_run(const Parts&... parts) {
    fail("a recomputed block ", parts...,
         " when it ran again. It must do the same work both times: pass its inputs as arguments, and leave the "
         "model's mode alone until backward");
  }

  void take_again(size_t index, const at::Tensor& tensor) {
    Saved& saved = saved_.at(index);
    if (!saved.is_needed) return;
    if (tensor.scalar_type() != saved.type || tensor.sizes() != saved.sizes)
      fail_on_second_run("first saved ", describe(saved.type, saved.sizes), ", and ", describe(tensor));
    saved.keep(tensor);
  }

  void run_again() {
    if (const auto input = surroundings_.changed_input()) {
      fail("a tensor of ", *input,
           " that a recomputed block reads has been changed in place since. Write x = x + y instead of x += y");
    }
    size_t needed = saved_.size();
    while (!saved_[needed - 1].is_needed) --needed;
    size_t count = 0;
    const int pass = backward_pass_id();
    const auto take = [&](const at::Tensor& tensor) -> SavedTensorHooks::Unpack {
      if (count < needed) take_again(count++, tensor);
      // Autograd would not clean up after a backward pass of the block's own that ended so.
      if (count == needed && backward_pass_id() == pass) throw HasAllTensors();  // NOLINT(hicpp-exception-baseclass)
      return [kept = tensor.tensor_data()] { return kept; };
    };

    const Surroundings::Rewind rewind(surroundings_);
    Surroundings second;
    try {
      std::list<Autocast> autocasts;
      for (const auto& [device, precision] : autocasts_) autocasts.emplace_back(device, precision);
      const c10::AutoGradMode with_gradients(true);
      const SavedTensorHooks hooks(take);
      const Surroundings::Watch watch(second);
      again_();
    } catch (const HasAllTensors&) {  // NOLINT(bugprone-empty-catch): it is the usual end
    }
    if (const auto input = second.input_replaced_since(surroundings_))
      fail_on_second_run("read another tensor, of ", *input, ',');
    for (Saved& saved : saved_) {
      // The rewind is about to end.
      if (saved.tensor.defined() && surroundings_.is_written(saved.tensor) && version_of(saved.tensor) == saved.version)
        saved.keep(saved.tensor.clone());
    }
  }

  std::function<void()> again_;
  Surroundings surroundings_;
  std::vector<std::pair<at::Device, Precision>> autocasts_;
  std::recursive_mutex mutex_;
  std::vector<Saved> saved_;
};

/// What the graph keeps in a tensor's place.
class Ticket {
 public:
  Ticket(std::shared_ptr<RecomputedBlock> block, const at::Tensor& tensor)
      : block_(std::move(block)), index_(block_->add(tensor)) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket() { block_->forget(index_); }

  [[nodiscard]] at::Tensor redeem() const { return block_->tensor(index_); }

 private:
  std::shared_ptr<RecomputedBlock> block_;
  size_t index_;
};

}  // namespace

void run_recomputed(const std::function<void()>& first, std::function<void()> again) {
  const auto block = std::make_shared<RecomputedBlock>(std::move(again));
  {
    const SavedTensorHooks hooks([&](const at::Tensor& tensor) {
      return std::bind_front(&Ticket::redeem, std::make_shared<Ticket>(block, tensor));
    });
    const Surroundings::Watch watch(block->surroundings());
    first();
  }
  block->drop_tensors();
  block->surroundings().check_can_rewind();
}

}  // namespace lockstep::detail
