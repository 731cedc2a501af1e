#pragma once

#include <utility>
#include <vector>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// The devices whose default random generators a rank on `device` draws from: the CPU, and its GPU if it has one.
std::vector<at::Device> random_devices(at::Device device);

at::Tensor generator_state(at::Device device);
void set_generator_state(at::Device device, const at::Tensor& state);
uint64_t generator_seed(at::Device device);
void seed_generator(at::Device device, uint64_t seed);

/// Those of all the `random_devices`.
void seed_generators_of(at::Device device, uint64_t seed);

/// One for the CPU that shares nothing with the default one.
at::Generator new_generator(uint64_t seed);

/// Puts the generators of a rank on `device` back as they are now, when it is destroyed.
class KeepGenerators {
 public:
  explicit KeepGenerators(at::Device device);
  KeepGenerators(const KeepGenerators&) = delete;
  KeepGenerators& operator=(const KeepGenerators&) = delete;
  ~KeepGenerators();

 private:
  std::vector<std::pair<at::Device, at::Tensor>> states_;
};

}  // namespace lockstep::detail
