// Registers the simulated GPU with LibTorch and Lockstep.

#include <cstdlib>
#include <iostream>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <lockstep/core/environment.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/parts.h"
#include "simulated_gpu/simulated_gpu.h"
#include "simulated_gpu/streams.h"

namespace lockstep::testing::simulated {
namespace {

using c10::Device;
using c10::Stream;

int gpu_count = 0;

Stream stream_of(Device device, size_t id) {
  const auto index = static_cast<c10::DeviceIndex>(device.has_index() ? device.index() : current_gpu);
  return Stream(Stream::UNSAFE, Device(c10::kPrivateUse1, index), static_cast<c10::StreamId>(id));
}

Point& point_of(void* event) {
  return *static_cast<Point*>(event);
}

/// CUDA's own switches to an event's GPU and back, which makes a context on the thread's GPU too.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return c10::kPrivateUse1; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(gpu_count);
  }
  [[nodiscard]] Device getDevice() const override { return {type(), static_cast<c10::DeviceIndex>(current_gpu)}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_gpu = static_cast<uint8_t>(device.index()); }

  [[nodiscard]] Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  [[nodiscard]] Stream getStream(Device device) const override { return stream_of(device, current_stream); }
  [[nodiscard]] Stream getDefaultStream(Device device) const override { return stream_of(device, 0); }
  [[nodiscard]] Stream getStreamFromGlobalPool(Device device, bool /*urgent*/) const override {
    return stream_of(device, new_stream());
  }
  [[nodiscard]] Stream exchangeStream(Stream stream) const override {
    return stream_of(stream.device(), std::exchange(current_stream, stream.id()));
  }
  [[nodiscard]] bool queryStream(const Stream& stream) const override { return host_has_seen(end_of(stream.id())); }
  void synchronizeStream(const Stream& stream) const override { host_wait(end_of(stream.id())); }

  void record(void** event, const Stream& stream, c10::DeviceIndex /*index*/, c10::EventFlag /*flag*/) const override {
    touch_gpu(current_gpu);
    records_events = true;
    if (*event == nullptr) *event = new Point;
    point_of(*event) = end_of(stream.id());
  }

  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    touch_gpu(current_gpu);
    delete &point_of(event);
  }

  void block(void* event, const Stream& stream) const override {
    touch_gpu(current_gpu);
    make_wait(stream.id(), point_of(event));
  }

  bool queryEvent(void* event) const override { return looks_finished(point_of(event)); }
  void synchronizeEvent(void* event) const override { host_wait(point_of(event)); }

  double elapsedTime(void* first, void* second, c10::DeviceIndex /*index*/) const override {
    return point_of(second).milliseconds - point_of(first).milliseconds;
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    gpu_allocator().recordStream(data, stream);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return gpu_generator();
  }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
};

void fail_on_faults() {
  const std::vector<std::string> faults = take_faults();
  for (const std::string& fault : faults) std::cerr << "simulated GPU: " << fault << '\n';
  if (!faults.empty()) std::_Exit(EXIT_FAILURE);
}

bool install() {
  gpu_count = detail::Environment().integer("SIMULATED_GPUS", 0, 16).value_or(0);
  if (gpu_count == 0) return false;
  c10::register_privateuse1_backend("simulated");
  static const c10::impl::DeviceGuardImplRegistrar registered(c10::kPrivateUse1, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(c10::kPrivateUse1, &gpu_allocator());
  register_operators();
  register_autocast();
  register_attention();
  register_recurrent_cells();
  detail::gpu_platform() = make_platform(gpu_count);
  return std::atexit(fail_on_faults) == 0;
}

const bool kIsActive = install();

}  // namespace

bool is_active() {
  return kIsActive;
}

const at::Generator& gpu_generator() {
  static const at::Generator generator = at::detail::createCPUGenerator();
  return generator;
}

}  // namespace lockstep::testing::simulated
