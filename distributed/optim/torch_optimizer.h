#pragma once

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/distributed/optim/optimizer.h>

namespace torch::optim {
class Optimizer;
}

namespace lockstep {

/// A `torch::optim` optimizer of `model`'s parameters, for trainers, handlers and checkpoints. It must outlive this.
///
/// Any kind can step, and has the option "lr". The state of SGD, Adam, AdamW, RMSprop and Adagrad can also be saved: by
/// parameter name, and with each group's options, which LibTorch's own loading drops.
class TorchOptimizer final : public Optimizer {
 public:
  TorchOptimizer(DataParallelBase model, torch::optim::Optimizer& optimizer);

  void step() override;
  void zero_grad() override;
  [[nodiscard]] size_t group_count() const override;
  [[nodiscard]] double option(size_t group, std::string_view name) const override;
  void set_option(size_t group, std::string_view name, double value) override;
  [[nodiscard]] StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 private:
  void check_rates_agree() const;

  DataParallelBase model_;
  torch::optim::Optimizer* optimizer_;
};

}  // namespace lockstep
