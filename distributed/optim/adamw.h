#pragma once

#include <lockstep/distributed/optim/sharded_optimizer.h>

namespace lockstep {

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

/// `torch::optim::AdamW`'s update, sharded and fused with the gradient reduction.
class AdamW final : public detail::ShardedOptimizerWith<AdamWOptions> {
 public:
  explicit AdamW(const DataParallelBase& model, const AdamWOptions& options = {});

  /// A template only so that GCC 12 prefers the first for options in braces.
  template <class = void>
  AdamW(const DataParallelBase& model, const std::vector<ParameterGroup<AdamWOptions>>& groups)
      : AdamW(groups, model) {}

 private:
  AdamW(const std::vector<ParameterGroup<AdamWOptions>>& groups, const DataParallelBase& model);

  [[nodiscard]] std::vector<detail::OptionRef> options_of(size_t group) const override;
  void check_options(size_t group) const override;
  [[nodiscard]] bool uses_moments(size_t /*group*/) const override { return true; }
  [[nodiscard]] detail::UpdateStep step_of(size_t group, int64_t number) const override;
};

}  // namespace lockstep
