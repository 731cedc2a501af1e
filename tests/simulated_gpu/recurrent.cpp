// Off the CPU, LibTorch's recurrent layers call fused cells that only CUDA has. These compute the same from plain
// operators, which autograd follows, so they need no workspace for a backward pass.

#include <ATen/ops/lerp.h>
#include <torch/library.h>

#include "parts.h"

namespace lockstep::testing::simulated {
namespace {

using Bias = const std::optional<at::Tensor>&;

at::Tensor with_bias(const at::Tensor& gates, Bias bias) {
  return bias && bias->defined() ? gates.add(bias->to(gates.dtype())) : gates;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(const at::Tensor& input_gates, const at::Tensor& hidden_gates,
                                                         const at::Tensor& cell, Bias input_bias, Bias hidden_bias) {
  const auto gates = with_bias(input_gates, input_bias).add(with_bias(hidden_gates, hidden_bias)).chunk(4, 1);
  const at::Tensor next =
      gates[1].sigmoid().mul(cell.to(input_gates.dtype())).addcmul(gates[0].sigmoid(), gates[2].tanh());
  return {gates[3].sigmoid().mul(next.tanh()), next, {}};
}

std::tuple<at::Tensor, at::Tensor> gru_cell(const at::Tensor& input_gates, const at::Tensor& hidden_gates,
                                            const at::Tensor& hidden, Bias input_bias, Bias hidden_bias) {
  const auto from_input = with_bias(input_gates, input_bias).chunk(3, 1);
  const auto from_hidden = with_bias(hidden_gates, hidden_bias).chunk(3, 1);
  const at::Tensor reset = from_input[0].add(from_hidden[0]).sigmoid();
  const at::Tensor kept = from_input[1].add(from_hidden[1]).sigmoid();
  return {at::lerp(from_input[2].add(reset.mul(from_hidden[2])).tanh(), hidden.to(kept.dtype()), kept), {}};
}

}  // namespace

void register_recurrent_cells() {
  torch::Library& cells = lasting_library("aten", c10::DispatchKey::AutogradPrivateUse1);
  cells.impl("_thnn_fused_lstm_cell", lstm_cell);
  cells.impl("_thnn_fused_gru_cell", gru_cell);
}

}  // namespace lockstep::testing::simulated
