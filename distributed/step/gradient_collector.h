#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <c10/core/Stream.h>

#include <lockstep/distributed/arithmetic/gradient_writer.h>
#include <lockstep/torch_internals/loss_graph.h>

namespace lockstep::detail {

/// When a bucket leaves, once it has all the gradients of a backward pass.
enum class Departure : uint8_t {
  AfterBackward,  ///< Not before the pass has ended.
  InOrder,        ///< Within the pass, after the buckets before it.
  AtOnce,         ///< Within the pass, in any order.
};

/// Takes each gradient from autograd as it is made, and says when a bucket is complete. It knows no other rank.
class GradientCollector {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;

    /// Called for each bucket in index order, and nothing is then written to that bucket in that pass. Those
    /// that leave at once may be complete many times, also with nothing in them.
    virtual void on_bucket_complete(size_t bucket) = 0;

    /// The program has read a `.grad()` that is undefined.
    virtual void on_missing_gradient(size_t slot) = 0;
  };

  /// Puts a hook on the parameter of each slot, for as long as this lives.
  GradientCollector(const Buckets& memory, GradientWriter& writer, Listener& listener);
  GradientCollector(const GradientCollector&) = delete;
  GradientCollector& operator=(const GradientCollector&) = delete;
  ~GradientCollector();

  /// Adds the parameters that autograd is to fill to `trained`.
  void begin_backward(const Weighting& weighting, Departure departure, std::vector<at::Tensor>& trained);

  /// Keeps the parameters that the pass will not reach from holding back their buckets, and all later ones.
  void expect(const LossGraph& graph);

  /// If it `completes_all`, the listener hears of each bucket that is still to be complete.
  void end_backward(bool completes_all);
  [[nodiscard]] bool is_in_backward() const { return is_in_backward_; }

  /// Forgets the backward pass, even from its middle.
  void reset();

 private:
  class Hook;

  void on_gradient(size_t slot);
  [[nodiscard]] at::Tensor lend_for(size_t slot, const at::Tensor& left, const at::Tensor& right);
  void stop_waiting_for(size_t slot);
  void flush(size_t bucket);
  void complete_full_buckets();

  at::Device device_;
  const Buckets& memory_;
  GradientWriter& writer_;
  Listener& listener_;

  // Of the present backward pass.
  bool is_in_backward_ = false;
  size_t complete_buckets_ = 0;
  Departure departure_ = Departure::AfterBackward;
  Weighting weighting_;
  std::optional<c10::Stream> stream_;  ///< The one on which it was called.
  std::vector<bool> is_awaited_;       ///< For each slot.
  std::vector<int> awaited_slots_;     ///< For each bucket.
  std::shared_ptr<void> skip_unreached_;
};

}  // namespace lockstep::detail
