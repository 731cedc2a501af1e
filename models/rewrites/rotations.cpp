#include <algorithm>

#include <lockstep/models/rewrites/chains.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

/// Whether the operand is half 0 or half 1 of each of `x`'s rows.
bool is_half_of(const Operand& operand, int64_t half, const Operand& x, const Links& links) {
  const Node* const slice = links.inner(operand, "aten.slice.Tensor");
  if (slice == nullptr || slice->inputs[0].value != x.value || constant_number(*slice->argument("step")) != 1 ||
      !is_last_axis(slice->argument("dim")->constant, *links.tensor(x))) {
    return false;
  }
  const int64_t width = last_size_of(*links.tensor(x)).value_or(0);
  if (width == 0 || width % 2 != 0) return false;
  const auto is_at = [&](const char* name, int64_t usual, int64_t wanted) {
    const Operand& bound = *slice->argument(name);
    return bound.is_none() ? usual == wanted
                           : bound.constant.isInt() && std::min(bound.constant.toInt(), width) == wanted;
  };
  return is_at("start", 0, half * width / 2) && is_at("end", width, (half + 1) * width / 2);
}

/// Whether the operand is `cat(-second half, first half)` of `x`.
bool is_quarter_turn_of(const Operand& operand, const Operand& x, const Links& links) {
  const Node* const joined = links.inner(operand, "aten.cat.default");
  if (joined == nullptr || !is_last_axis(joined->argument("dim")->constant, *links.tensor(x))) return false;
  const std::vector<Operand>& halves = joined->inputs[0].elements;
  const Node* const negation = halves.size() == 2 ? links.inner(halves[0], "aten.neg.default") : nullptr;
  return negation != nullptr && is_half_of(negation->inputs[0], 1, x, links) && is_half_of(halves[1], 0, x, links);
}

/// `x * cos + turned * sin`. Only in that order does the result have the layout of `x`.
std::optional<Chain> rotation_ending_at(const Node& last, const Links& links) {
  if (!is_plain_sum(last)) return std::nullopt;
  const Node* const straight = links.inner(last.inputs[0], "aten.mul.Tensor");
  const Node* const turned = links.inner(last.inputs[1], "aten.mul.Tensor");
  if (straight == nullptr || turned == nullptr) return std::nullopt;
  const Operand& x = straight->inputs[0];
  const Operand& cosines = straight->inputs[1];
  const Operand& sines = turned->inputs[1];
  if (links.tensor(x) == nullptr || !links.are_alike(cosines, sines) ||
      !is_quarter_turn_of(turned->inputs[0], x, links))
    return std::nullopt;
  return Chain{{x.value, cosines.value, sines.value}, fused_rotation};
}

}  // namespace

int64_t fuse_rotations(Graph& graph) {
  return fuse_chains(graph, "a fused rotation", rotation_ending_at);
}

}  // namespace lockstep::detail::exported
