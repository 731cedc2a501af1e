#include <lockstep/torch_internals/deferred_dispatch.h>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <lockstep/core/error.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/operator_arguments.h>

namespace lockstep::detail {
namespace {

/// Of the operators that this thread is in.
struct OuterCalls {
  bool writes = false;
  bool autocasts = false;
};

thread_local OuterCalls outer_calls;

/// Autocast and autograd keep the copy of each weight, and those would add up to a whole model.
void defer_cast(const at::Tensor& cast, const at::Tensor& source) {
  if (cast.device() != source.device() || cast.dtype() == source.dtype() || source.is_inference()) return;
  const auto load = [fresh = cast.variable_data(), weight = source.detach(), version = source._version(),
                     layout = TensorLayout::of(cast)]() mutable {
    if (fresh.defined()) return std::exchange(fresh, {});
    if (weight._version() != version) fail("a sharded parameter was changed between its forward and backward passes");
    return weight.new_empty_strided(layout.sizes, layout.strides, layout.type).copy_(weight);
  };
  cast.set_data(loaded_on_use(TensorLayout::of(cast), cast.device(), load));
}

void hold_arguments(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const size_t first = stack->size() - arguments.size();
  const OuterCalls outer = outer_calls;
  // These only call others, of which `copy_` may need no more than the rounded values.
  const bool autocasts = keys.has_any(c10::autocast_dispatch_keyset);
  const bool converts = op.schema().name() == "aten::_to_copy";
  HeldStorages held;
  std::vector<at::Tensor> written;
  bool reads = false;
  for (size_t place = 0; place < arguments.size(); ++place) {
    // A view needs no values. If the operator copies after all, as `reshape` may, it calls one that comes here too.
    const c10::AliasInfo* const alias = arguments[place].alias_info();
    const bool is_viewed = alias != nullptr && (!alias->isWrite() || op.hasTag(at::Tag::inplace_view));
    for_each_tensor_in((*stack)[first + place], [&](const at::Tensor& tensor) {
      // A resident tensor has an address, which a view's owner may go on to read.
      if (deferred_storage_of(tensor) == nullptr) return await_arrival(tensor);
      if (is_viewed) return;
      if (alias != nullptr || !(autocasts || converts)) held.add(tensor);
      reads = true;
      if (alias != nullptr && !outer.writes) written.push_back(tensor);
    });
  }
  const bool is_autocast = reads && outer.autocasts && converts;
  const at::Tensor cast_source = is_autocast ? (*stack)[first].toTensor() : at::Tensor();
  {
    const auto leave = c10::make_scope_exit([&] { outer_calls = outer; });
    outer_calls = {outer.writes || !written.empty(), reads ? autocasts : outer.autocasts};
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kDeferredKey), stack);
  }
  for (const at::Tensor& tensor : written) deferred_storage_of(tensor)->keep_edit();
  if (is_autocast) defer_cast(stack->back().toTensor(), cast_source);
}

void copy_or_round(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  constexpr size_t kArguments = 3;
  const at::Tensor to = torch::jit::peek(*stack, 0, kArguments).toTensor();
  const at::Tensor from = torch::jit::peek(*stack, 1, kArguments).toTensor();
  DeferredStorage* const source = deferred_storage_of(from);
  const bool is_recorded =
      from.requires_grad() && c10::GradMode::is_enabled() && keys.has_any(c10::autograd_dispatch_keyset);
  const bool rounds = from.dtype() == at::kFloat && (to.dtype() == at::kBFloat16 || to.dtype() == at::kHalf) &&
                      !from.is_neg() && to.device() == from.device() && deferred_storage_of(to) == nullptr;
  if (source == nullptr || is_recorded || !rounds || !source->copy_rounded(from, to))
    return hold_arguments(op, keys, stack);
  torch::jit::drop(*stack, kArguments - 1);
}

void register_fallback() {
  const auto library = [](const char* name) {
    return new torch::Library(torch::Library::IMPL, name, kDeferredKey, __FILE__, __LINE__);
  };
  static torch::Library* const everything = library("_");
  everything->fallback(torch::CppFunction::makeFromBoxedFunction<&hold_arguments>());
  static torch::Library* const aten = library("aten");
  aten->impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy_or_round>());
  // They need no values.
  for (const char* name : {"_has_compatible_shallow_copy_type", "empty_like", "full_like", "is_same_size", "new_empty",
                           "new_empty_strided", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like"}) {
    aten->impl(name, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace

c10::DispatchKey deferred_key() {
  static const c10::DispatchKey key = (register_fallback(), kDeferredKey);
  return key;
}

}  // namespace lockstep::detail
