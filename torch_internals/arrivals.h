#pragma once

#include <future>

#include <ATen/core/Tensor.h>

#include <lockstep/core/stream.h>

// Tensors whose new values another thread is still writing. While there are any, each of LibTorch's operators first
// waits for those among its arguments, on whichever thread. Code that reads their memory itself calls `await_arrival`.

namespace lockstep::detail {

/// Ready when the values have been written, or on a GPU when that has been queued.
using Arrival = std::shared_future<StreamEvent>;

/// It holds for all tensors of the storage, and must be followed by `forget_arrival` while that lives.
void expect_arrival(const c10::Storage& storage, const Arrival& arrival);
void forget_arrival(const c10::Storage& storage);

/// Makes what follows wait for the tensor's values, if they are expected. Throws if they will never come.
void await_arrival(const at::Tensor& tensor);

}  // namespace lockstep::detail
