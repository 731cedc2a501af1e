#pragma once

#include <lockstep/distributed/optim/sharded_optimizer.h>

namespace lockstep {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// `torch::optim::SGD`'s update, sharded and fused with the gradient reduction.
class SGD final : public detail::ShardedOptimizerWith<SGDOptions> {
 public:
  explicit SGD(const DataParallelBase& model, const SGDOptions& options = {});

  /// A template only so that GCC 12 prefers the first for options in braces.
  template <class = void>
  SGD(const DataParallelBase& model, const std::vector<ParameterGroup<SGDOptions>>& groups) : SGD(groups, model) {}

 private:
  SGD(const std::vector<ParameterGroup<SGDOptions>>& groups, const DataParallelBase& model);

  [[nodiscard]] std::vector<detail::OptionRef> options_of(size_t group) const override;
  void check_options(size_t group) const override;
  [[nodiscard]] bool uses_moments(size_t group) const override { return options(group).momentum != 0; }
  [[nodiscard]] detail::UpdateStep step_of(size_t group, int64_t number) const override;
};

}  // namespace lockstep
