#pragma once

#include <functional>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/distributed/optim/optimizer.h>

namespace torch::optim {
class Optimizer;
}

namespace lockstep {

/// A `torch::optim` optimizer of `model`'s parameters, for trainers, handlers and checkpoints. It must outlive this.
///
/// Any kind can step, and has the option "lr". The state of SGD, Adam, AdamW, RMSprop, Adagrad and LBFGS can also be
/// saved: by parameter name, and with each group's options, which LibTorch's own loading drops. Loading adds any groups
/// that the saved one had gained.
class TorchOptimizer final : public Optimizer {
 public:
  TorchOptimizer(DataParallelBase model, torch::optim::Optimizer& optimizer);

  void step() override;

  /// For LBFGS, which evaluates the step's loss at several points. Call it after the first `backward`, like `step()`.
  /// `evaluate_again` repeats the step's forward and backward passes.
  void step(const std::function<void()>& evaluate_again);
  [[nodiscard]] bool evaluates_repeatedly() const;

  void zero_grad() override;
  [[nodiscard]] size_t group_count() const override;
  [[nodiscard]] double option(size_t group, std::string_view name) const override;
  void set_option(size_t group, std::string_view name, double value) override;
  [[nodiscard]] StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 private:
  void check_parameters();
  void check_options_agree() const;
  [[nodiscard]] std::string describe_options() const;  ///< A line for each.

  DataParallelBase model_;
  torch::optim::Optimizer* optimizer_;
  size_t checked_groups_ = 0;
};

}  // namespace lockstep
