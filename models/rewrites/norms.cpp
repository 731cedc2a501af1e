#include <limits>

#include <lockstep/models/rewrites/chains.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

/// Whether the operand is the mean of the squares of each of `x`'s rows.
bool is_mean_square(const Operand& operand, const Operand& x, const Links& links) {
  const Node* const mean = links.inner(operand, "aten.mean.dim");
  if (mean == nullptr || !mean->argument("keepdim")->is(true) || !mean->argument("dtype")->is_none()) return false;
  const c10::IValue& axes = mean->argument("dim")->constant;
  const Node* const square = links.inner(mean->inputs[0], "aten.pow.Tensor_Scalar");
  return axes.isList() && axes.toListRef().size() == 1 && is_last_axis(axes.toListRef()[0], *links.tensor(x)) &&
         square != nullptr && square->inputs[0].value == x.value && constant_number(square->inputs[1]) == 2;
}

bool is_float32(const TensorMeta* tensor) {
  return tensor != nullptr && tensor->type == at::kFloat;
}

/// `x * rsqrt(mean(x^2) + epsilon)`.
std::optional<Chain> unweighted_norm(const Node& product, const Links& links) {
  const Operand& x = product.inputs[0];
  const Node* const root = links.inner(product.inputs[1], "aten.rsqrt.default");
  const Node* const sum = root == nullptr ? nullptr : links.inner(root->inputs[0], "aten.add.Tensor");
  if (sum == nullptr || !is_plain_sum(*sum) || !is_float32(links.tensor(x))) return std::nullopt;
  const std::optional<double> epsilon = constant_number(sum->inputs[1]);
  if (!epsilon || !is_mean_square(sum->inputs[0], x, links)) return std::nullopt;
  return Chain{{x.value}, [epsilon = *epsilon](at::TensorList inputs, const TensorFunction& written) {
                 return fused_rms_norm(inputs, written, epsilon);
               }};
}

/// Llama converts the normed rows back to the type that it was given.
std::optional<Chain> weighted_norm(const Operand& normed, const Operand& weight, const Links& links) {
  if (!is_float32(links.tensor(normed)) || !is_float32(links.tensor(weight))) return std::nullopt;
  const Node* const conversion = links.inner(normed, "aten.to.dtype");
  if (conversion != nullptr && !conversion->argument("memory_format")->is_none()) return std::nullopt;
  const Node* const product = links.inner(conversion != nullptr ? conversion->inputs[0] : normed, "aten.mul.Tensor");
  std::optional<Chain> chain = product == nullptr ? std::nullopt : unweighted_norm(*product, links);
  if (!chain) return std::nullopt;
  const std::optional<int64_t> width = last_size_of(*links.tensor(normed));
  if (!width || links.dimensions(weight) != 1 || last_size_of(*links.tensor(weight)) != width) return std::nullopt;
  chain->inputs.push_back(weight.value);
  return chain;
}

/// On the CPU, `aten.rms_norm` only calls the same arithmetic, and makes the result contiguous.
std::optional<Chain> norm_operator(const Node& norm, const Links& links) {
  const Operand& weight = *norm.argument("weight");
  const c10::IValue& shape = norm.argument("normalized_shape")->constant;
  const Operand& given = *norm.argument("eps");
  const std::optional<double> epsilon =
      given.is_none() ? std::numeric_limits<float>::epsilon() : constant_number(given);
  if (!is_float32(links.tensor(norm.inputs[0])) || !shape.isList() || shape.toListRef().size() != 1 || !epsilon)
    return std::nullopt;
  Chain chain{{norm.inputs[0].value}, [epsilon = *epsilon](at::TensorList inputs, const TensorFunction& written) {
                return inputs[0].is_contiguous() ? fused_rms_norm(inputs, written, epsilon) : written(inputs);
              }};
  if (!weight.is_none()) chain.inputs.push_back(weight.value);
  return chain;
}

std::optional<Chain> norm_ending_at(const Node& last, const Links& links) {
  if (last.target == "aten.rms_norm.default") return norm_operator(last, links);
  if (last.target != "aten.mul.Tensor") return std::nullopt;
  for (const size_t side : {0, 1}) {
    if (std::optional<Chain> chain = weighted_norm(last.inputs[side], last.inputs[1 - side], links)) return chain;
  }
  return unweighted_norm(last, links);
}

}  // namespace

int64_t fuse_norms(Graph& graph) {
  return fuse_chains(graph, "a fused RMS norm", norm_ending_at);
}

}  // namespace lockstep::detail::exported
