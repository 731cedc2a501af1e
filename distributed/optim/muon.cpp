#include <lockstep/distributed/optim/muon.h>

#include <algorithm>
#include <cmath>

#include <lockstep/core/tensor_text.h>

namespace lockstep {
namespace {

/// Moves the singular values to about 1, by a polynomial whose coefficients are those of Jordan et al., "Muon: An
/// optimizer for hidden layers in neural networks", 2024.
at::Tensor orthogonalized(const at::Tensor& matrix, int64_t steps, double eps) {
  if (matrix.size(0) > matrix.size(1)) return orthogonalized(matrix.t(), steps, eps).t();  // For a smaller Gram matrix.
  constexpr double kLinear = 3.4445;
  constexpr double kCubic = -4.7750;
  constexpr double kQuintic = 2.0315;
  at::Tensor result = matrix.div(matrix.norm().clamp_min(eps));
  for (int64_t step = 0; step < steps; ++step) {
    const at::Tensor gram = result.mm(result.t());
    result = result.addmm(gram.addmm(gram, gram, kCubic, kQuintic), result, kLinear);
  }
  return result;
}

std::vector<detail::RuleGroup> muon_groups(const DataParallelBase& model, std::vector<at::Tensor> hidden,
                                           const MuonOptions& options, const AdamWOptions& adamw_options) {
  std::erase_if(hidden, [](const at::Tensor& parameter) { return parameter.dim() < 2; });
  if (hidden.empty()) detail::fail("Muon was given no hidden matrix. Pass it the parameters of the hidden layers");
  std::vector<at::Tensor> others = model.parameters();
  std::erase_if(others, [&](const at::Tensor& parameter) {
    return std::ranges::any_of(hidden, [&](const at::Tensor& matrix) { return matrix.is_same(parameter); });
  });
  return {{std::move(hidden), options}, {std::move(others), adamw_options}};
}

}  // namespace

std::vector<RuleOption> MuonOptions::options() {
  return {{"lr", &lr},
          {"weight_decay", &weight_decay},
          {"momentum", &momentum},
          {"nesterov", &nesterov},
          {"eps", &eps},
          {"ns_steps", &ns_steps},
          {"match_rms_adamw", &match_rms_adamw},
          {"bfloat16", &bfloat16}};
}

void MuonOptions::check() const {
  check_rule_option("Muon", "lr", lr);
  check_rule_option("Muon", "weight_decay", weight_decay);
  check_rule_option("Muon", "momentum", momentum, 1);
  check_rule_option("Muon", "eps", eps);
  check_rule_option("Muon", "ns_steps", static_cast<double>(ns_steps), 100);
}

void MuonOptions::update(const ParameterSlice& slice) const {
  if (slice.parameter.dim() < 2) {
    detail::fail("Muon's rule needs a matrix, but ", quote(slice.name), " is ", detail::describe(slice.parameter),
                 ". Use lockstep::Muon, which gives such parameters to AdamW");
  }
  const at::Tensor& mean = slice.state[0].lerp_(slice.gradient, 1 - momentum);
  const at::Tensor matrix = (nesterov ? slice.gradient.lerp_(mean, momentum) : mean).flatten(1);
  const at::Tensor direction = orthogonalized(bfloat16 ? matrix.to(at::kBFloat16) : matrix, ns_steps, eps);

  const auto rows = static_cast<double>(matrix.size(0));
  const auto columns = static_cast<double>(matrix.size(1));
  const double gain =
      match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns)) : std::sqrt(std::max(1.0, rows / columns));
  slice.parameter.mul_(1 - lr * weight_decay).sub_(direction.reshape_as(slice.parameter), lr * gain);
}

Muon::Muon(const DataParallelBase& model, const std::vector<at::Tensor>& hidden, const MuonOptions& options,
           const AdamWOptions& adamw_options)
    : ShardedOptimizerBase(model, muon_groups(model, hidden, options, adamw_options)) {}

}  // namespace lockstep
