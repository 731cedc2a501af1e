#include <lockstep/kernels/as_written.h>

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

namespace lockstep::detail {

std::vector<at::Tensor> gradients_as_written(const TensorFunction& written, std::vector<at::Tensor> inputs,
                                             const at::Tensor& result_gradient) {
  const bool is_differentiated = c10::GradMode::is_enabled();
  const c10::AutoGradMode with_gradients(true);
  std::vector<at::Tensor> sources;
  for (at::Tensor& input : inputs) {
    // Through an alias, since hooks on the input must run only once.
    if (input.requires_grad()) input = sources.emplace_back(input.alias());
  }
  const std::vector<at::Tensor> found =
      torch::autograd::grad({written(inputs)}, sources, {result_gradient}, std::nullopt, is_differentiated);
  std::vector<at::Tensor> gradients(inputs.size());
  for (size_t place = 0, next = 0; place < inputs.size(); ++place) {
    if (inputs[place].requires_grad()) gradients[place] = found[next++];
  }
  return gradients;
}

}  // namespace lockstep::detail
