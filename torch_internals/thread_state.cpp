#include <lockstep/torch_internals/thread_state.h>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace lockstep::detail {

bool is_in_backward() {
  return static_cast<bool>(torch::autograd::get_current_node());
}

int backward_pass_id() {
  return torch::autograd::get_current_graph_task_id();
}

}  // namespace lockstep::detail
