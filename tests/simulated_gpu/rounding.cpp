#include <bit>
#include <cmath>
#include <set>
#include <span>

#include <ATen/Context.h>

#include <lockstep/core/random.h>

#include "simulated_gpu/rounding.h"

namespace lockstep::testing::simulated {
namespace {

using Names = std::set<std::string_view>;

bool is_matrix_product(std::string_view name) {
  static const Names kNames{"mm", "addmm", "bmm", "baddbmm"};
  return kNames.contains(name);
}

bool adds_up_first_input(std::string_view name) {
  static const Names kNames{"sum", "mean", "var", "std", "var_mean", "linalg_vector_norm", "dot"};
  return kNames.contains(name);
}

bool depends_on_shape(std::string_view name) {
  static const Names kNames{"addmv",
                            "convolution",
                            "native_batch_norm",
                            "native_layer_norm",
                            "native_group_norm",
                            "_softmax",
                            "_log_softmax",
                            "_scaled_dot_product_flash_attention_for_cpu"};
  return kNames.contains(name) || is_matrix_product(name) || adds_up_first_input(name);
}

bool is_transcendental(std::string_view name) {
  static const Names kNames{"exp",  "expm1", "log",   "log1p",   "sin",  "cos",
                            "tanh", "erf",   "rsqrt", "sigmoid", "gelu", "silu"};
  return kNames.contains(name);
}

/// Such as "gelu" for both aten::gelu and aten::gelu_backward.
std::string_view family_of(const c10::FunctionSchema& schema) {
  const std::string_view name = std::string_view(schema.name()).substr(schema.name().find("::") + 2);
  return name.substr(0, name.find("_backward"));
}

/// `change` takes the bits of each element of a dense tensor.
template <class Number, class Bits>
void change_bits(const at::Tensor& tensor, const auto& change) {
  for (Number& number : std::span(static_cast<Number*>(tensor.data_ptr()), tensor.numel())) {
    if (std::isfinite(number)) number = std::bit_cast<Number>(static_cast<Bits>(change(std::bit_cast<Bits>(number))));
  }
}

void round_factors_to_tf32(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  static const Names kFactors{"input", "weight", "grad_output", "mat1", "mat2", "batch1", "batch2"};
  const bool adds_to_self = schema.argumentIndexWithName("beta").has_value();
  for (size_t place = 0; place < stack.size(); ++place) {
    const std::string& name = schema.arguments()[place].name();
    const bool is_factor = kFactors.contains(name) || (name == "self" && !adds_to_self);
    if (!is_factor || stack[place].toTensor().dtype() != at::kFloat) continue;
    stack[place] = stack[place].toTensor().clone();
    change_bits<float, uint32_t>(stack[place].toTensor(), [](uint32_t bits) { return (bits + 0x1000U) & ~0x1FFFU; });
  }
}

/// Whole numbers, and those of few digits, are exact in any order.
template <class Number, class Bits>
void change_last_bits(const at::Tensor& result, uint64_t seed) {
  change_bits<Number, Bits>(result, [&](Bits bits) {
    const auto number = std::bit_cast<Number>(bits);
    const bool is_exact = (bits & 0xFFU) == 0 || number == std::trunc(number);
    return is_exact ? bits : bits ^ (detail::derive_seed(seed, bits) & 3U);
  });
}

}  // namespace

void call_with_gpu_rounding(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool has_host_number) {
  const c10::DispatchKeySet on_cpu(c10::DispatchKey::CPU);
  if (has_host_number && op.operator_name() == c10::OperatorName("aten::div", "out")) {
    const at::Tensor divisor = stack[1].toTensor();
    if (stack[0].toTensor().is_floating_point() && !divisor.is_complex()) {
      stack[1] = divisor.to(at::promote_types(stack[0].toTensor().scalar_type(), at::kFloat)).reciprocal();
      return c10::Dispatcher::singleton().findSchemaOrThrow("aten::mul", "out").redispatchBoxed(on_cpu, &stack);
    }
  }
  const std::string_view family = family_of(op.schema());
  if (family == "convolution" ? at::globalContext().allowTF32CuDNN()
                              : is_matrix_product(family) && at::globalContext().allowTF32CuBLAS()) {
    round_factors_to_tf32(op.schema(), stack);
  }
  if (!depends_on_shape(family) && !is_transcendental(family)) return op.redispatchBoxed(on_cpu, &stack);

  const int64_t terms = stack.front().toTensor().numel();
  op.redispatchBoxed(on_cpu, &stack);
  for (const c10::IValue& value : stack) {
    const at::Tensor& result = value.toTensor();
    if (!result.defined() || !result.is_non_overlapping_and_dense()) continue;
    if (adds_up_first_input(family) && terms <= 2 * result.numel()) continue;  // Two terms have no order.
    const uint64_t seed = depends_on_shape(family) ? result.numel() : 0;
    if (result.dtype() == at::kFloat) change_last_bits<float, uint32_t>(result, seed);
    if (result.dtype() == at::kDouble) change_last_bits<double, uint64_t>(result, seed);
  }
}

}  // namespace lockstep::testing::simulated
