#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <ATen/core/Tensor.h>

// The steps of `torch.vmap`, which export leaves in a graph one by one.

namespace lockstep::detail {

/// Begins a map over `size` elements on this thread, and returns its level. `randomness` is as in Python.
int64_t enter_vmap(int64_t size, std::string_view randomness);

/// Ends the innermost one, and returns its level.
int64_t leave_vmap();

/// A tensor that operators take for one of its slices along `dimension`.
at::Tensor hide_dimension(const at::Tensor& tensor, int64_t dimension, int64_t level);

/// Undoes that for a result. One that does not depend on the slice is repeated `size` times.
at::Tensor show_dimension(const at::Tensor& tensor, int64_t level, int64_t size, int64_t dimension);

/// At its end, leaves the maps that an exception has left open.
class VmapScope {
 public:
  VmapScope();
  VmapScope(const VmapScope&) = delete;
  VmapScope& operator=(const VmapScope&) = delete;
  ~VmapScope();

 private:
  size_t depth_;
};

}  // namespace lockstep::detail
