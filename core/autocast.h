#pragma once

#include <c10/core/Device.h>

#include <lockstep/core/precision.h>

namespace lockstep {

/// While it lives, this thread's operators on `device` choose their types as under Python's `torch.autocast`: matrix
/// products and convolutions run in `precision`, and losses in float32. Put the forward pass and the loss in its scope,
/// and not `backward`. Scopes nest, and Float32 turns autocast off.
class Autocast {
 public:
  Autocast(c10::Device device, Precision precision);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  c10::DeviceType device_type_;
  bool was_enabled_;
  c10::ScalarType earlier_type_;
};

}  // namespace lockstep
