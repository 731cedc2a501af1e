#include <lockstep/engine/data/delivery.h>

namespace lockstep::detail {
namespace {

Prefetcher::Make with_pinning(Prefetcher::Make load, const Delivery::Route& route) {
  if (route.device.is_cpu()) return load;
  return [load = std::move(load), route](int64_t number) {
    use_device(route.device);
    std::shared_ptr<void> batch = load(number);
    route.for_each_tensor(batch.get(), [](at::Tensor& tensor) { tensor = pinned_copy(tensor); });
    return batch;
  };
}

}  // namespace

Delivery::Delivery(Prefetcher::Make load, int64_t first, int64_t end, Prefetcher::Limits limits, Route route)
    : route_(route), loaded_(with_pinning(std::move(load), route), first, end, limits) {}

Delivery::Upload Delivery::start_upload() {
  Upload started;
  try {
    started.batch = loaded_.next();
    if (!started.batch) return started;
    const OnStream aside(side_stream(route_.device, SideStream::Upload));
    route_.for_each_tensor(started.batch.get(), [&](at::Tensor& tensor) {
      if (tensor.is_cpu()) tensor = tensor.to(route_.device, tensor.scalar_type(), /*non_blocking=*/true);
    });
    started.arrived = Marker(route_.device);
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
  return present.batch;
}

}  // namespace lockstep::detail
