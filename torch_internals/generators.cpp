#include <lockstep/core/generators.h>

#include <mutex>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

namespace lockstep::detail {
namespace {

template <class Action>
auto with_generator(at::Device device, const Action& action) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return action(generator);
}

}  // namespace

std::vector<at::Device> random_devices(at::Device device) {
  std::vector<at::Device> devices{at::kCPU};
  if (!device.is_cpu()) devices.push_back(device);
  return devices;
}

at::Tensor generator_state(at::Device device) {
  return with_generator(device, [](at::Generator& generator) { return generator.get_state(); });
}

void set_generator_state(at::Device device, const at::Tensor& state) {
  with_generator(device, [&](at::Generator& generator) { generator.set_state(state); });
}

uint64_t generator_seed(at::Device device) {
  return with_generator(device, [](at::Generator& generator) { return generator.current_seed(); });
}

void seed_generator(at::Device device, uint64_t seed) {
  with_generator(device, [&](at::Generator& generator) { generator.set_current_seed(seed); });
}

void seed_generators_of(at::Device device, uint64_t seed) {
  for (const at::Device drawn : random_devices(device)) seed_generator(drawn, seed);
}

at::Generator new_generator(uint64_t seed) {
  return at::detail::createCPUGenerator(seed);
}

KeepGenerators::KeepGenerators(at::Device device) {
  for (const at::Device drawn : random_devices(device)) states_.emplace_back(drawn, generator_state(drawn));
}

KeepGenerators::~KeepGenerators() {
  for (const auto& [device, state] : states_) set_generator_state(device, state);
}

}  // namespace lockstep::detail
