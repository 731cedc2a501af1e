#include <lockstep/engine/data/delivery.h>

#include <lockstep/torch_internals/host_copy.h>

namespace lockstep::detail {
namespace {

/// A batch for a GPU, as its loading thread leaves it.
struct Loaded {
  std::shared_ptr<void> batch;
  StreamEvent made;  ///< Of the tensors that the dataset made on the GPU, on that thread's stream.
};

/// Adds what the loading thread does for the device: pinning for a GPU, and `on_device` for the CPU.
Prefetcher::Make for_device(Prefetcher::Make load, const Delivery::Route& route) {
  return [load = std::move(load), route](int64_t number) -> std::shared_ptr<void> {
    if (!route.device.is_cpu()) use_device(route.device);
    std::shared_ptr<void> batch = load(number);
    if (batch && route.device.is_cpu() && route.on_device) route.on_device(batch.get());
    if (!batch || route.device.is_cpu()) return batch;
    bool is_on_gpu = false;
    route.for_each_tensor(batch.get(), [&](at::Tensor& tensor) {
      is_on_gpu = is_on_gpu || !tensor.is_cpu();
      tensor = pinned_copy(tensor);
    });
    return std::make_shared<Loaded>(Loaded{std::move(batch), is_on_gpu ? StreamEvent(route.device) : StreamEvent()});
  };
}

}  // namespace

Delivery::Delivery(Prefetcher::Make load, int64_t first, int64_t end, Prefetcher::Limits limits, const Route& route)
    : route_(route), loaded_(for_device(std::move(load), route), first, end, limits) {}

Delivery::Upload Delivery::start_upload() {
  Upload started;
  try {
    const auto loaded = std::static_pointer_cast<Loaded>(loaded_.next());
    if (!loaded) return started;
    started.batch = loaded->batch;
    const OnStream aside(side_stream(route_.device, SideStream::Upload));
    loaded->made.hold_current_stream();
    route_.for_each_tensor(started.batch.get(), [&](at::Tensor& tensor) {
      if (tensor.is_cpu()) tensor = upload_pinned(tensor, route_.device);
    });
    started.arrived = StreamEvent(route_.device);
  } catch (...) {
    started.error = std::current_exception();
  }
  return started;
}

std::shared_ptr<void> Delivery::next() {
  if (route_.device.is_cpu()) return loaded_.next();
  const Upload present = ahead_ ? *std::exchange(ahead_, std::nullopt) : start_upload();
  if (present.error) std::rethrow_exception(present.error);
  if (!present.batch) return nullptr;
  if (route_.looks_ahead) ahead_ = start_upload();

  present.arrived.hold_current_stream();
  const c10::Stream user = current_stream(route_.device);
  route_.for_each_tensor(present.batch.get(), [&](at::Tensor& tensor) { note_use(tensor, user); });
  if (route_.on_device) route_.on_device(present.batch.get());
  return present.batch;
}

}  // namespace lockstep::detail
