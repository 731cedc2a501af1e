#include <lockstep/models/rewrites/chains.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

std::optional<Chain> gate_ending_at(const Node& last, const Links& links) {
  if (last.target != "aten.mul.Tensor" || !links.are_alike(last.inputs[0], last.inputs[1])) return std::nullopt;
  for (const size_t side : {0, 1}) {
    const ValueId gated = last.inputs[1 - side].value;
    if (const Node* const silu = links.inner(last.inputs[side], "aten.silu.default"))
      return Chain{{silu->inputs[0].value, gated}, fused_silu_gate};
    const Node* const gelu = links.inner(last.inputs[side], "aten.gelu.default");
    if (gelu != nullptr && gelu->argument("approximate")->constant == c10::IValue("tanh"))
      return Chain{{gelu->inputs[0].value, gated}, fused_gelu_gate};
  }
  return std::nullopt;
}

}  // namespace

int64_t fuse_gates(Graph& graph) {
  return fuse_chains(graph, "a fused gate", gate_ending_at);
}

}  // namespace lockstep::detail::exported
