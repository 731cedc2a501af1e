#include <lockstep/core/stream.h>

#include <map>
#include <mutex>
#include <tuple>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>

namespace lockstep::detail {

using c10::impl::VirtualGuardImpl;

void use_device(c10::Device device) {
  if (!device.is_cpu()) VirtualGuardImpl(device.type()).setDevice(device);
}

c10::Stream current_stream(c10::Device device) {
  return device.is_cpu() ? c10::Stream(c10::Stream::DEFAULT, device)
                         : VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream side_stream(c10::Device device, SideStream which) {
  const c10::Stream current = current_stream(device);  // Its device has an index, even if `device` has none.
  if (device.is_cpu()) return current;
  static std::mutex mutex;
  static std::map<std::tuple<c10::DeviceType, c10::DeviceIndex, SideStream>, c10::Stream> streams;
  const std::scoped_lock lock(mutex);
  const std::tuple key(device.type(), current.device_index(), which);
  if (!streams.contains(key)) {
    // Communication goes ahead of queued computation, since other ranks wait for it.
    const bool is_urgent = which == SideStream::Communication;
    streams.emplace(key, VirtualGuardImpl(device.type()).getStreamFromGlobalPool(current.device(), is_urgent));
  }
  return streams.at(key);
}

StreamEvent::StreamEvent(c10::Device device, Timing timing) {
  if (device.is_cpu()) return;
  event_ = std::make_shared<c10::Event>(
      device.type(), timing == Timing::On ? c10::EventFlag::BACKEND_DEFAULT : c10::EventFlag::PYTORCH_DEFAULT);
  event_->record(current_stream(device));
}

bool StreamEvent::is_reached() const {
  return !event_ || event_->query();
}

void StreamEvent::wait() const {
  if (!is_reached()) event_->synchronize();
}

void StreamEvent::hold_current_stream() const {
  if (event_) event_->block(current_stream({event_->device_type(), event_->device_index()}));
}

Seconds StreamEvent::since(const StreamEvent& earlier) const {
  return std::chrono::duration<double, std::milli>(earlier.event_->elapsedTime(*event_));
}

OnSideStream::OnSideStream(c10::Device device, SideStream which) : device_(device) {
  if (device.is_cpu()) return;
  const StreamEvent ready(device);
  away_.emplace(side_stream(device, which));
  ready.hold_current_stream();
}

OnSideStream::~OnSideStream() {
  if (!away_) return;
  try {
    const StreamEvent done(device_);
    away_.reset();
    done.hold_current_stream();
  } catch (...) {
    log::debug(message_of());  // Only a device that has faulted fails here, and its next call says so too.
  }
}

void note_use(const at::Tensor& tensor, c10::Stream stream) {
  if (tensor.device() != stream.device() || tensor.is_cpu() || !tensor.has_storage() || tensor.numel() == 0) return;
  VirtualGuardImpl(stream.device_type()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

}  // namespace lockstep::detail
