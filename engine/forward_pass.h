#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <lockstep/core/precision.h>
#include <lockstep/distributed/data_parallel.h>
#include <lockstep/engine/division.h>

namespace lockstep::detail {

/// Runs a model on each piece of a batch. A rank without rows skips it, unless the model holds collectives, and is sent
/// what the pass has changed on the first rank with rows: a teacher's average, say, or spectral norm's vectors. That is
/// only for a batch's first round, since ranks whose pieces differ in size must not wait for each other in the rest.
class ForwardPass {
 public:
  ForwardPass(DataParallelBase model, Precision precision) : model_(std::move(model)), precision_(precision) {}

  /// Before a run, with its division and the sizes of its shares as far as they are known. A collective.
  void expect(std::shared_ptr<const Division> division, const std::vector<int64_t>& share_sizes);

  /// Calls `forward` under autocast, unless it is skipped. Float32 leaves the caller's own as it is. A collective.
  void run(size_t round, int64_t rows, bool has_tensors, const std::function<void()>& forward);

  /// Detached, and under autocast as float32.
  [[nodiscard]] at::Tensor as_prediction(const at::Tensor& output) const;

 private:
  /// The first rank that runs the model, if some other does not. A collective.
  [[nodiscard]] std::optional<int> find_sender(bool runs) const;

  void run_here(const std::function<void()>& forward) const;

  /// Why the pass must leave this parameter alone, or an empty text.
  [[nodiscard]] std::string refusal_to_change(const NamedTensor& parameter) const;
  [[nodiscard]] bool has_refusals() const;
  void check_changes(const std::vector<NamedTensor>& changed) const;
  void send_changes(const std::vector<NamedTensor>& changed, int sender, bool runs) const;

  DataParallelBase model_;
  std::shared_ptr<const Division> division_;
  Precision precision_;
  bool expects_empty_shares_ = false;
  bool may_miss_changes_ = false;
  uint64_t passes_ = 0;
};

}  // namespace lockstep::detail
