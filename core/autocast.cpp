#include <lockstep/core/autocast.h>

#include <ATen/autocast_mode.h>

namespace lockstep {

Autocast::Autocast(c10::Device device, Precision precision)
    : device_type_(device.type()),
      was_enabled_(at::autocast::is_autocast_enabled(device_type_)),
      earlier_type_(at::autocast::get_autocast_dtype(device_type_)) {
  const bool enables = precision != Precision::Float32;
  at::autocast::set_autocast_enabled(device_type_, enables);
  if (enables) at::autocast::set_autocast_dtype(device_type_, scalar_type(precision));
  // LibTorch caches each weight's 16-bit copy, whatever its type.
  if (at::autocast::increment_nesting() > 1 && enables && scalar_type(precision) != earlier_type_) {
    at::autocast::clear_cache();
  }
}

Autocast::~Autocast() {
  // The copies would be stale after the optimizer's step, or of the wrong type for the outer scope.
  if (at::autocast::decrement_nesting() == 0 || at::autocast::get_autocast_dtype(device_type_) != earlier_type_) {
    at::autocast::clear_cache();
  }
  at::autocast::set_autocast_enabled(device_type_, was_enabled_);
  at::autocast::set_autocast_dtype(device_type_, earlier_type_);
}

}  // namespace lockstep
