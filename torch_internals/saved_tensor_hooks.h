#pragma once

#include <functional>
#include <memory>

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <lockstep/torch_internals/backward_on_this_thread.h>

namespace lockstep::detail {

/// While it lives, each tensor that autograd saves on this thread goes to new hooks from `make`. Scopes nest.
class SavedTensorHooks {
 public:
  using Maker = std::function<std::unique_ptr<torch::autograd::SavedVariableHooks>()>;

  explicit SavedTensorHooks(Maker make);
  SavedTensorHooks(const SavedTensorHooks&) = delete;
  SavedTensorHooks& operator=(const SavedTensorHooks&) = delete;
  ~SavedTensorHooks();

 private:
  Maker make_;
  const Maker* outer_;
  BackwardOnThisThread backward_;
};

}  // namespace lockstep::detail
