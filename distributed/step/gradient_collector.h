#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <c10/core/Stream.h>

#include <lockstep/distributed/route/gradient_writer.h>
#include <lockstep/distributed/step/loss_graph.h>

namespace lockstep::detail {

/// Takes each gradient from autograd as it is made, and says when a bucket is complete. It knows no other rank.
class GradientCollector {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;

    /// Called once in a step for each bucket, in index order, and nothing is written to that bucket afterwards. Those
    /// that leave at once may be complete many times, also with nothing in them.
    virtual void on_bucket_complete(size_t bucket) = 0;

    /// The program has read a `.grad()` that is undefined.
    virtual void on_missing_gradient(size_t slot) = 0;
  };

  /// Puts a hook on the parameter of each slot, for as long as this lives.
  GradientCollector(at::Device device, const Buckets& memory, GradientWriter& writer, Listener& listener);
  GradientCollector(const GradientCollector&) = delete;
  GradientCollector& operator=(const GradientCollector&) = delete;
  ~GradientCollector();

  /// Adds the parameters that autograd is to fill to `trained`.
  void begin_backward(const Weighting& weighting, Departure departure, std::vector<at::Tensor>& trained);

  /// Keeps the parameters that the pass will not reach from holding back their buckets, and all later ones.
  void expect(const LossGraph& graph);

  void end_backward();
  [[nodiscard]] bool is_in_backward() const { return is_in_backward_; }

  /// After a step's last backward pass.
  void complete_remaining_buckets();

  /// Forgets the step, even from the middle of a backward pass.
  void reset();

 private:
  class Hook;

  void on_gradient(size_t slot);
  [[nodiscard]] at::Tensor lend_for(size_t slot, const at::Tensor& left, const at::Tensor& right);
  void stop_waiting_for(size_t slot);
  void flush(size_t bucket);
  void complete_full_buckets();
  void leave_backward();

  at::Device device_;
  const Buckets& memory_;
  GradientWriter& writer_;
  Listener& listener_;
  size_t complete_buckets_ = 0;

  // Of the present backward pass.
  bool is_in_backward_ = false;
  Departure departure_ = Departure::AfterStep;
  Weighting weighting_;
  std::optional<c10::Stream> stream_;  ///< The one on which it was called.
  std::vector<bool> is_awaited_;       ///< For each slot.
  std::vector<int> awaited_slots_;     ///< For each bucket.
  std::shared_ptr<void> skip_unreached_;
};

}  // namespace lockstep::detail
