// The simulated GPU's operators: a few of its own for memory, and the CPU's for all else.

#include <atomic>
#include <set>

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/parts.h"
#include "simulated_gpu/rounding.h"
#include "simulated_gpu/simulated_gpu.h"
#include "simulated_gpu/streams.h"

namespace lockstep::testing::simulated {
namespace {

std::atomic<int64_t> pageable_upload_count = 0;

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> device, std::optional<bool> /*pinned*/,
                 std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device.value());
  return at::detail::empty_generic(sizes, &gpu_allocator(), kKeys, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(device.value());
  return at::detail::empty_strided_generic(sizes, strides, &gpu_allocator(), kKeys, c10::dtype_or_default(type));
}

/// Only for tensors whose contents do not matter, as an operator's output.
const at::Tensor& resize_on_gpu(const at::Tensor& tensor, c10::IntArrayRef sizes,
                                std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) {
    const at::Tensor fresh = empty(sizes, tensor.scalar_type(), {}, tensor.device(), {}, format);
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides(), 0);
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const size_t stream = current_stream;
  const bool is_upload = !is_on_gpu(from);
  const bool is_download = !is_on_gpu(to);
  const bool is_pageable = (is_upload || is_download) && !is_pinned((is_upload ? from : to).const_data_ptr());
  if (is_upload && is_pageable) ++pageable_upload_count;
  const double megabytes = is_upload ? static_cast<double>(to.nbytes()) / 1e6 : 0;
  begin_operation(stream, megabytes * kUploadMillisecondsPerMegabyte * (is_pageable ? 2 : 1));

  const at::Tensor source = is_upload ? from : access(from, stream, false, "a copy");
  if (is_download && non_blocking && !is_pageable) {
    when_host_sees(stream, [target = to.detach(), values = source.clone()] { target.copy_(values); });
    return to;
  }
  (is_download ? to : access(to, stream, true, "a copy")).copy_(source);
  if (is_download || (is_upload && !non_blocking)) host_wait(end_of(stream));
  return to;
}

/// Those whose result, or its shape, a GPU's host has to wait for.
bool makes_host_wait(const std::string& name, const torch::jit::Stack& arguments) {
  static const std::set<std::string> kNames{"aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",
                                            "aten::masked_select",       "aten::bincount", "aten::_unique2",
                                            "aten::unique_consecutive"};
  const auto is_mask = [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().dtype() == at::kBool;
  };
  return kNames.contains(name) || (name == "aten::index" && std::ranges::any_of(arguments[1].toListRef(), is_mask));
}

/// One call of an operator, on CPU tensors over the same memory.
class CpuCall {
 public:
  explicit CpuCall(std::string name) : name_(std::move(name)) { begin_operation(current_stream); }

  c10::IValue to_cpu(const c10::IValue& value, const c10::Argument& argument) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (value.isNone() && argument.name() == "generator") return gpu_generator();
    return mapped(value, [&](const at::Tensor& tensor) {
      if (!is_on_gpu(tensor)) {
        TORCH_CHECK(tensor.dim() == 0, name_, " expected all tensors to be on the same device");
        return tensor;
      }
      const bool writes = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
      device_ = tensor.device();
      const at::Tensor alias = access(tensor, current_stream, writes, name_);
      return pairs_.emplace_back(argument.is_out() ? alias.clone() : alias, tensor).first;
    });
  }

  /// The CPU's kernel gets copies of the outputs, since it may resize them.
  void fill_outputs() const {
    for (const auto& [on_cpu, on_gpu] : pairs_) {
      if (on_cpu.numel() > 0 && on_cpu.const_data_ptr() == on_gpu.const_data_ptr()) continue;
      access(resize_on_gpu(on_gpu, on_cpu.sizes(), {}), current_stream, true, name_).copy_(on_cpu);
    }
  }

  [[nodiscard]] c10::IValue to_gpu(const c10::IValue& value) const {
    return mapped(value, [&](const at::Tensor& tensor) {
      for (const auto& [on_cpu, on_gpu] : pairs_) {
        if (on_cpu.is_same(tensor)) return on_gpu;
      }
      const at::Tensor dense = tensor.clone();
      at::Tensor result = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, device_, {});
      access(result, current_stream, true, name_).copy_(dense);
      return result;
    });
  }

 private:
  template <class Change>
  static c10::IValue mapped(const c10::IValue& value, const Change& change) {
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : at::Tensor();
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& element : value.toListRef()) list.push_back(mapped(element, change));
    return list;
  }

  std::string name_;
  c10::Device device_{c10::kPrivateUse1};
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
};

void run_on_cpu(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = handle.schema();
  const at::DisableRecordFunctionGuard as_one_kernel;
  torch::jit::Stack values = torch::jit::pop(*stack, schema.arguments().size());
  const bool waits = makes_host_wait(schema.name(), values);
  const bool has_host_number = values.size() > 1 && values[1].isTensor() && !is_on_gpu(values[1].toTensor());
  CpuCall call(schema.name());
  for (size_t i = 0; i < values.size(); ++i) values[i] = call.to_cpu(values[i], schema.arguments()[i]);
  call_with_gpu_rounding(handle, values, has_host_number);
  call.fill_outputs();
  for (const c10::IValue& value : values) stack->push_back(call.to_gpu(value));
  if (waits) host_wait(end_of(current_stream));
}

/// The CPU's kernel takes no generator, and would draw from the host's.
std::tuple<at::Tensor, at::Tensor> drop_out(const at::Tensor& input, double chance, std::optional<bool> training) {
  const double kept = training.value_or(true) ? 1 - chance : 1;
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept);
  return {input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept), mask};
}

/// On a device that LibTorch does not know, convolutions go to operators that have no kernel for the CPU.
void convolve(const c10::OperatorHandle& /*handle*/, torch::jit::Stack* stack) {
  run_on_cpu(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", ""), stack);
}

void convolve_backward(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  constexpr int64_t kBiasSizesAt = 3;
  const auto first = stack->end() - std::ssize(handle.schema().arguments());
  const std::vector<int64_t> bias_sizes{first->toTensor().size(1)};
  stack->insert(first + kBiasSizesAt, bias_sizes);
  run_on_cpu(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution_backward", ""), stack);
}

}  // namespace

int64_t pageable_uploads() {
  return pageable_upload_count;
}

torch::Library& lasting_library(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void register_operators() {
  torch::Library& own = lasting_library("aten", c10::DispatchKey::PrivateUse1);
  own.impl("empty.memory_format", empty);
  own.impl("empty_strided", empty_strided);
  own.impl("resize_", resize_on_gpu);
  own.impl("_copy_from", copy_from);
  own.impl("as_strided", at::native::as_strided_tensorimpl);
  own.impl("view", at::native::view);
  own.impl("view_as_real", at::native::view_as_real);
  own.impl("view_as_complex", at::native::view_as_complex);
  // A lazy conjugate is resolved by a copy, which would otherwise ask for the same again.
  lasting_library("aten", c10::DispatchKey::Conjugate).impl("_copy_from", torch::CppFunction::makeFallthrough());
  // As CUDA's may, its tensors replace the CPU's in place, which is how a module is moved.
  own.impl("_has_compatible_shallow_copy_type",
           [](const at::Tensor& /*to*/, const at::Tensor& /*from*/) { return true; });
  own.impl("unfold", at::native::unfold);
  own.impl("_reshape_alias", at::native::_reshape_alias);
  own.impl("convolution_overrideable", torch::CppFunction::makeFromBoxedFunction<&convolve>());
  own.impl("convolution_backward_overrideable", torch::CppFunction::makeFromBoxedFunction<&convolve_backward>());
  own.impl("native_dropout", drop_out);
  // LibTorch's stand-in for devices without this kernel cannot take channels-last images, as CUDA's can.
  own.impl("native_group_norm", torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  lasting_library("_", c10::DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace lockstep::testing::simulated
