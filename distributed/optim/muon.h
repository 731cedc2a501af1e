#pragma once

#include <lockstep/distributed/optim/adam.h>

namespace lockstep {

/// The options, and the UpdateRule, of Python's `torch.optim.Muon`: momentum, made nearly orthogonal by Newton-Schulz
/// steps. A parameter of more than two dimensions is taken as a matrix with a row for each entry of its first.
struct MuonOptions {
  static constexpr bool kNeedsWholeParameters = true;

  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  double eps = 1e-7;
  int64_t ns_steps = 5;

  /// Scales each matrix's update to the size of AdamW's, so that the two can share a learning rate. This is Python's
  /// `adjust_lr_fn="match_rms_adamw"`.
  bool match_rms_adamw = false;

  /// Takes the Newton-Schulz steps in bfloat16, as Python does. That is faster on a GPU, but it magnifies the rounding
  /// in which runs on different numbers of ranks differ.
  bool bfloat16 = false;

  [[nodiscard]] std::vector<RuleOption> options();
  [[nodiscard]] static std::vector<std::string> state_names() { return {"momentum_buffer"}; }
  void check() const;
  void update(const ParameterSlice& slice) const;
};

/// Muon for a model's hidden matrices, which are group 0, and AdamW for all its other parameters, which are group 1.
class Muon final : public detail::ShardedOptimizerBase {
 public:
  /// `hidden` are the parameters of the hidden layers, so without embeddings and the output layer. Their biases and
  /// gains go to AdamW too.
  Muon(const DataParallelBase& model, const std::vector<at::Tensor>& hidden, const MuonOptions& options = {},
       const AdamWOptions& adamw_options = {});

  /// They may be changed between steps, in the same way on every rank.
  MuonOptions& options() { return rule_of<MuonOptions>(0); }
  AdamWOptions& adamw_options() { return rule_of<AdamWOptions>(1); }
  [[nodiscard]] const MuonOptions& options() const { return rule_of<MuonOptions>(0); }
  [[nodiscard]] const AdamWOptions& adamw_options() const { return rule_of<AdamWOptions>(1); }
};

}  // namespace lockstep
