// CUDA's autocast, from LibTorch's own lists of operators.

#include <ATen/autocast_mode.h>

#include "simulated_gpu/parts.h"

namespace lockstep::testing::simulated {
namespace {

enum class Policy : uint8_t { Lower, Float32, Float32Result, Widest };

bool is_cast(const c10::IValue& value) {
  return value.isTensor() && at::autocast::is_eligible(value.toTensor(), c10::kPrivateUse1);
}

at::ScalarType type_for(Policy policy, c10::ArrayRef<c10::IValue> arguments) {
  const auto is_wide = [](const c10::IValue& value) {
    return is_cast(value) && value.toTensor().dtype() == at::kFloat;
  };
  if (policy == Policy::Float32 || (policy == Policy::Widest && std::ranges::any_of(arguments, is_wide)))
    return at::kFloat;
  return at::autocast::get_autocast_dtype(c10::kPrivateUse1);
}

template <Policy kPolicy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const size_t count = op.schema().arguments().size();
  const auto first = stack->end() - static_cast<int64_t>(count);
  if constexpr (kPolicy == Policy::Float32Result) {
    c10::IValue& type = first[op.schema().argumentIndexWithName("dtype").value()];
    if (is_cast(*first) && type.isNone()) type = at::kFloat;
  } else {
    const at::ScalarType type = type_for(kPolicy, torch::jit::last(*stack, count));
    for (auto value = first; value != stack->end(); ++value) {
      if (value->isTensor()) *value = at::autocast::cached_cast(type, value->toTensor(), c10::kPrivateUse1);
      if (value->isTensorList())
        *value = at::autocast::cached_cast(type, at::TensorList(value->toTensorVector()), c10::kPrivateUse1);
    }
  }
  op.callBoxed(stack);
}

void refuse_autocast(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false, op.schema().name(), " is unsafe to autocast");
}

template <c10::BoxedKernel::BoxedKernelFunction* kKernel>
void register_each(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) library.impl(name, torch::CppFunction::makeFromBoxedFunction<kKernel>());
}

}  // namespace

#define OPERATOR_NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),

void register_autocast() {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastPrivateUse1;
  lasting_library("_", kKey).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& library = lasting_library("aten", kKey);
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): the macro joins an operator's name and its overload's
  register_each<cast_and_call<Policy::Lower>>(library, {AT_FORALL_LOWER_PRECISION_FP(OPERATOR_NAME)});
  register_each<cast_and_call<Policy::Float32>>(library, {AT_FORALL_FP32(OPERATOR_NAME)});
  // NOLINTEND(bugprone-suspicious-missing-comma)
  register_each<cast_and_call<Policy::Float32>>(library, {"norm.Scalar", "norm.ScalarOpt_dim"});
  register_each<cast_and_call<Policy::Float32Result>>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(OPERATOR_NAME)});
  register_each<cast_and_call<Policy::Widest>>(library, {AT_FORALL_PROMOTE(OPERATOR_NAME)});
  register_each<refuse_autocast>(library, {"binary_cross_entropy"});
}

#undef OPERATOR_NAME

}  // namespace lockstep::testing::simulated
