#pragma once

#include <cstdint>
#include <memory>

#include <lockstep/distributed/data_parallel.h>

namespace lockstep {

/// Those of Python's `torch.amp.GradScaler`.
struct GradScalerOptions {
  double initial_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;

  /// The scale grows after so many steps in a row without an overflow.
  int64_t growth_interval = 2000;
};

/// Keeps float16 gradients from underflowing. While it lives, its model's `backward` scales the loss and unscales the
/// gradient, so the loop needs no other change. A step that overflows on any rank is skipped on all, as one without
/// weight is, and lowers the scale. Copies refer to the same scaler.
class GradScaler {
 public:
  explicit GradScaler(const DataParallelBase& model, const GradScalerOptions& options = {});

  /// For a model that is trained `together_with` the first.
  void add_model(const DataParallelBase& model);

  /// These wait for a GPU.
  [[nodiscard]] double scale() const;
  [[nodiscard]] int64_t skipped_steps() const;

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  class Scale;
  std::shared_ptr<Scale> scale_;
};

}  // namespace lockstep
