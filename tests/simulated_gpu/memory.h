#pragma once

#include <string>

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

namespace lockstep::testing::simulated {

c10::DeviceAllocator& gpu_allocator();
c10::Allocator& pinned_allocator();
bool is_pinned(const void* data);

inline bool is_on_gpu(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone();
}

/// Notes that `stream`'s latest operation uses `tensor`, and returns a CPU tensor over the same memory.
at::Tensor access(const at::Tensor& tensor, size_t stream, bool writes, const std::string& operation);

}  // namespace lockstep::testing::simulated
