#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

#include <lockstep/torch_internals/backward_on_this_thread.h>

namespace lockstep::detail {

/// Like Python's `saved_tensors_hooks`. While it lives, each tensor that autograd saves on this thread goes to `pack`.
/// The graph keeps what that returns instead, and calls it when it needs the tensor. Scopes nest.
class SavedTensorHooks {
 public:
  using Unpack = std::function<at::Tensor()>;
  using Pack = std::function<Unpack(const at::Tensor&)>;

  explicit SavedTensorHooks(Pack pack);
  SavedTensorHooks(const SavedTensorHooks&) = delete;
  SavedTensorHooks& operator=(const SavedTensorHooks&) = delete;
  ~SavedTensorHooks();

 private:
  Pack pack_;
  const Pack* outer_;
  BackwardOnThisThread backward_;
};

}  // namespace lockstep::detail
