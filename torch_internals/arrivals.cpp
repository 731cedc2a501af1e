#include <lockstep/torch_internals/arrivals.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include <ATen/record_function.h>

#include <lockstep/torch_internals/operator_arguments.h>

namespace lockstep::detail {
namespace {

std::unique_ptr<at::ObserverContext> await_arguments(const at::RecordFunction& call) {
  try {
    for (const c10::IValue& argument : call.inputs()) for_each_tensor_in(argument, await_arrival);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it may not throw, and the next collective will
  }
  return nullptr;
}

struct ExpectedArrivals {
  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, Arrival> by_storage;
  std::atomic<bool> has_any = false;
  at::CallbackHandle observer = 0;

  /// The observer slows each operator, so it is there only while needed.
  void update_observer() {
    if (has_any.exchange(!by_storage.empty()) == !by_storage.empty()) return;
    if (by_storage.empty()) return at::removeCallback(observer);
    observer = at::addGlobalCallback(
        at::RecordFunctionCallback(await_arguments).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  }
};

ExpectedArrivals& expected_arrivals() {
  static auto* const arrivals = new ExpectedArrivals;  // A model may outlive the static objects.
  return *arrivals;
}

}  // namespace

void expect_arrival(const c10::Storage& storage, const Arrival& arrival) {
  ExpectedArrivals& expected = expected_arrivals();
  const std::scoped_lock lock(expected.mutex);
  expected.by_storage.insert_or_assign(storage.unsafeGetStorageImpl(), arrival);
  expected.update_observer();
}

void forget_arrival(const c10::Storage& storage) {
  ExpectedArrivals& expected = expected_arrivals();
  const std::scoped_lock lock(expected.mutex);
  expected.by_storage.erase(storage.unsafeGetStorageImpl());
  expected.update_observer();
}

void await_arrival(const at::Tensor& tensor) {
  ExpectedArrivals& expected = expected_arrivals();
  if (!expected.has_any || !tensor.defined()) return;
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  std::unique_lock lock(expected.mutex);
  const auto found = expected.by_storage.find(storage.unsafeGetStorageImpl());
  if (found == expected.by_storage.end()) return;
  const Arrival arrival = found->second;
  lock.unlock();
  arrival.get().hold_current_stream();
  if (tensor.is_cpu()) forget_arrival(storage);  // On a GPU, the next use may be on another stream.
}

}  // namespace lockstep::detail
