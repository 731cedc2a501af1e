#include <lockstep/torch_internals/surroundings.h>

#include <algorithm>
#include <mutex>

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/operator_arguments.h>

namespace lockstep::detail {
namespace {

thread_local std::vector<Surroundings*> watching;

/// Only the outermost operator counts, since its schema speaks for those that it calls. A profiler's range is none.
thread_local int operator_depth = 0;

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  if (!call.operator_name() || operator_depth++ > 0) return nullptr;
  for (Surroundings* const surroundings : watching) surroundings->note_arguments(call);
  return nullptr;
}

void after_operator(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (!call.operator_name() || --operator_depth > 0) return;
  for (Surroundings* const surroundings : watching) surroundings->note_results(call);
}

const c10::StorageImpl* storage_behind(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

/// It has a version counter of its own.
at::Tensor bytes_in(const c10::Storage& storage) {
  const c10::DispatchKey backend = at::device(storage.device()).dtype(at::kByte).computeDispatchKey();
  auto bytes = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), c10::DispatchKeySet(backend),
                                                        c10::scalarTypeToTypeMeta(at::kByte));
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(storage.nbytes())});
  return bytes;
}

/// Returns the state that it had. Without `next`, that stays.
at::Tensor exchange_state(at::Generator generator, const at::Tensor& next = {}) {
  const std::scoped_lock lock(generator.mutex());
  at::Tensor state = generator.get_state();
  if (next.defined()) generator.set_state(next);
  return state;
}

/// cuDNN keeps that state to itself.
bool drops_out_in_cudnn(const c10::FunctionSchema& schema, c10::ArrayRef<const c10::IValue> arguments) {
  const auto argument = [&](const char* name) -> const c10::IValue& {
    return arguments[schema.argumentIndexWithName(name).value()];
  };
  return schema.argumentIndexWithName("has_biases") && schema.argumentIndexWithName("dropout") &&
         arguments.front().toTensor().is_cuda() && argument("train").toBool() && argument("dropout").toDouble() > 0 &&
         at::globalContext().userEnabledCuDNN();
}

/// Norms update their running statistics, although their schemas do not say so.
bool is_written_to(const c10::Argument& argument) {
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name().starts_with("running_");
}

}  // namespace

Surroundings::Watch::Watch(Surroundings& surroundings) {
  surroundings.note_device(at::kCPU);
  if (watching.empty()) {
    observer_ = at::addThreadLocalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}));
  }
  watching.push_back(&surroundings);
}

Surroundings::Watch::~Watch() {
  watching.back()->made_ = {};
  watching.pop_back();
  if (watching.empty()) at::removeCallback(observer_);
}

Surroundings::Rewind::Rewind(const Surroundings& surroundings) {
  for (const auto& [generator, first_state] : surroundings.generators_)
    undo_.emplace_back(std::bind_front(exchange_state, generator, exchange_state(generator, first_state)));
  for (const auto& [address, input] : surroundings.inputs_) {
    const c10::Storage storage(input.storage.lock());
    if (!storage || !input.first_bytes.defined() || storage.nbytes() != input.first_bytes.nbytes()) continue;
    const at::Tensor bytes = bytes_in(storage);
    undo_.emplace_back(
        [bytes, present = bytes.clone(), counter = input.counter, version = input.counter.current_version()]() mutable {
          bytes.copy_(present);
          counter.set_version(version);
        });
    bytes.copy_(input.first_bytes);
  }
}

Surroundings::Rewind::~Rewind() {
  try {
    for (const auto& step : undo_) step();
  } catch (...) {
    log::debug(message_of());  // Only a device that has faulted fails here, and its next call says so too.
  }
}

void Surroundings::check_can_rewind() const {
  if (obstacle_) std::rethrow_exception(obstacle_);
}

bool Surroundings::is_written(const at::Tensor& tensor) const {
  const auto input = inputs_.find(storage_behind(tensor));
  return input != inputs_.end() && input->second.is_written;
}

std::optional<std::string> Surroundings::changed_input() const {
  for (const auto& [address, input] : inputs_) {
    if (!input.is_written && input.counter.current_version() != input.version) return input.description;
  }
  return std::nullopt;
}

/// A table that the earlier run made and kept is new too, but takes the place of no such tensor.
std::optional<std::string> Surroundings::input_replaced_since(const Surroundings& earlier) const {
  for (size_t place = 0; place < order_of_inputs_.size(); ++place) {
    if (earlier.inputs_.contains(order_of_inputs_[place])) continue;
    const Input& input = inputs_.at(order_of_inputs_[place]);
    if (input.requires_grad) return input.description;
    if (input.may_be_temporary || place >= earlier.order_of_inputs_.size()) continue;
    const c10::StorageImpl* const before = earlier.order_of_inputs_[place];
    const Input& replaced = earlier.inputs_.at(before);
    if (!inputs_.contains(before) && !replaced.requires_grad && replaced.description == input.description)
      return input.description;
  }
  return std::nullopt;
}

void Surroundings::note_arguments(const at::RecordFunction& call) noexcept try {
  const auto op = c10::Dispatcher::singleton().findSchema(call.operator_name().value());
  if (!op) return;
  if (drops_out_in_cudnn(op->schema(), call.inputs()))
    fail("a recomputed block cannot repeat the dropout of cuDNN's recurrent layers. Put Dropout between single layers");
  for (size_t place = 0; const c10::IValue& argument : call.inputs()) {
    const bool is_written = is_written_to(op->schema().arguments().at(place++));
    if (argument.isDevice()) note_device(argument.toDevice());
    if (argument.isGenerator() && argument.toGenerator().defined()) note_generator(argument.toGenerator());
    for_each_tensor_in(argument, [&](const at::Tensor& tensor) { note_input(tensor, is_written); });
  }
} catch (...) {
  if (!obstacle_) obstacle_ = std::current_exception();
}

void Surroundings::note_results(const at::RecordFunction& call) {
  for (const c10::IValue& result : call.outputs()) {
    for_each_tensor_in(result, [&](const at::Tensor& tensor) {
      if (!inputs_.contains(storage_behind(tensor))) made_.insert(storage_behind(tensor));
    });
  }
}

void Surroundings::note_device(at::Device device) {
  if (device.is_meta() || std::ranges::count(devices_, device.type(), &at::Device::type) > 0) return;
  devices_.push_back(device);
  note_generator(at::globalContext().defaultGenerator(device));
}

void Surroundings::note_generator(at::Generator generator) {
  if (std::ranges::any_of(generators_, [&](const auto& known) { return known.first == generator; })) return;
  at::Tensor state = exchange_state(generator);
  generators_.emplace_back(std::move(generator), std::move(state));
}

void Surroundings::note_input(const at::Tensor& tensor, bool is_written) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  note_device(tensor.device());
  const c10::Storage& storage = impl.unsafe_storage();
  if (!storage || impl.is_wrapped_number() || impl.is_inference() || made_.contains(storage_behind(tensor))) return;
  auto found = inputs_.find(storage_behind(tensor));
  if (found == inputs_.end()) {
    Input input{storage.getWeakStorageImpl(),
                impl.version_counter(),
                impl.version_counter().current_version(),
                describe(tensor),
                tensor.requires_grad(),
                tensor.dim() == 0 || !storage.resizable()};
    found = inputs_.emplace(storage_behind(tensor), std::move(input)).first;
    order_of_inputs_.push_back(found->first);
  }
  if (!is_written || std::exchange(found->second.is_written, true)) return;
  if (tensor.requires_grad() && c10::GradMode::is_enabled()) {
    fail("a recomputed block changes its input of ", describe(tensor),
         " in place, so it cannot run again. Turn its first layer's inplace option off, or clone the input");
  }
  if (deferred_storage_of(tensor) != nullptr) return;
  await_arrival(tensor);  // An observer runs before the fallback that would wait.
  found->second.first_bytes = bytes_in(storage).clone();
}

}  // namespace lockstep::detail
