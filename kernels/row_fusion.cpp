#include <lockstep/kernels/row_fusion.h>

#include <algorithm>

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include <lockstep/kernels/replacements.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

bool suits_row_loops(const RowFusion& fusion, at::TensorList inputs) {
  for (size_t place = 0; const at::Tensor& input : inputs) {
    const RowInput kind = fusion.inputs.at(place++);
    if (!has_plain_floats(input) || input.dim() == 0 || input.stride(-1) != 1 || input.size(-1) != inputs[0].size(-1))
      return false;
    const bool fits = kind == RowInput::Weight ? input.dim() == 1
                      : kind == RowInput::Table
                          ? !input.requires_grad() && at::is_expandable_to(input.sizes(), inputs[0].sizes())
                          : input.sizes() == inputs[0].sizes() && input.strides() == inputs[0].strides();
    if (!fits) return false;
  }
  // For rows that overlap, the result would lie by columns.
  return simd::loops != nullptr && at::infer_dense_strides(inputs[0].sizes(), inputs[0].strides()).back() == 1;
}

/// Rows are taken in parts of a fixed size, so that no sum over them depends on the threads.
constexpr int64_t kRowsInPart = 64;

int64_t parts_of(const at::Tensor& rows) {
  return (rows.numel() / rows.size(-1) + kRowsInPart - 1) / kRowsInPart;
}

/// Calls `visit(part, starts)` for each row of the first tensor, in the order of its memory. `starts` has where that
/// row is in each of the tensors, which may be broadcast, and null for an undefined one.
template <size_t Count, class Visit>
void for_each_row(const std::array<at::Tensor, Count>& tensors, const Visit& visit) {
  at::TensorIteratorConfig config;
  std::vector<size_t> places;
  for (size_t place = 0; place < Count; ++place) {
    if (!tensors[place].defined()) continue;
    await_arrival(tensors[place]);
    config.add_owned_const_input(with_memory(tensors[place]).select(-1, 0));
    places.push_back(place);
  }
  at::TensorIterator rows = config.build();
  const int64_t grain = items_for_a_thread(kRowsInPart * tensors[0].size(-1));
  at::parallel_for(0, parts_of(tensors[0]), grain, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const auto visit_runs = [&](char** firsts, const int64_t* strides, int64_t length, int64_t runs) {
        const int64_t* const run_strides = strides + places.size();
        std::array<float*, Count> starts{};
        for (int64_t run = 0; run < runs; ++run) {
          for (int64_t row = 0; row < length; ++row) {
            for (size_t i = 0; i < places.size(); ++i)
              starts[places[i]] = reinterpret_cast<float*>(firsts[i] + run * run_strides[i] + row * strides[i]);
            visit(part, starts.data());
          }
        }
      };
      rows.serial_for_each(visit_runs, {part * kRowsInPart, std::min((part + 1) * kRowsInPart, rows.numel())});
    }
  });
  ++replaced_calls;
}

/// One call of a fusion, which lives until its backward pass.
class FusedCall : public torch::CustomClassHolder {
 public:
  FusedCall(const RowFusion& fusion, TensorFunction written) : fusion_(fusion), written_(std::move(written)) {}

  at::Tensor forward(at::TensorList inputs) {
    std::array<at::Tensor, 1 + kMostFusedInputs> tensors{at::empty_like(inputs[0])};
    std::ranges::copy(inputs, tensors.begin() + 1);
    const int64_t width = inputs[0].size(-1);
    for_each_row(tensors, [&](int64_t /*part*/, float** starts) {
      (simd::loops->*fusion_.loops).forward({width, fusion_.constant, starts + 1}, starts[0]);
    });
    strides_ = tensors[0].strides().vec();
    return tensors[0];
  }

  [[nodiscard]] std::vector<at::Tensor> to_keep(at::TensorList inputs) const {
    std::vector<at::Tensor> kept = inputs.vec();
    if (fusion_.inputs[0] == RowInput::LinearRows) kept[0].reset();
    return kept;
  }

  [[nodiscard]] std::vector<at::Tensor> backward(const at::Tensor& gradient, const std::vector<at::Tensor>& kept,
                                                 const std::vector<size_t>& wanted) const {
    constexpr size_t kGradients = 1 + kMostFusedInputs;
    std::array<at::Tensor, kGradients + kMostFusedInputs> tensors{gradient.stride(-1) == 1 ? gradient
                                                                                           : gradient.contiguous()};
    std::ranges::copy(kept, tensors.begin() + 1);
    const int64_t width = gradient.size(-1);
    std::vector<at::Tensor> gradients(kept.size());
    std::vector<size_t> weights;  // Each part has its own sum for these.
    for (const size_t place : wanted) {
      if (fusion_.inputs[place] == RowInput::Weight) {
        weights.push_back(place);
        gradients[place] = gradient.new_zeros({parts_of(gradient), width});
        tensors[kGradients + place] = gradients[place][0];
      } else {
        tensors[kGradients + place] = gradients[place] = gradient.new_empty_strided(gradient.sizes(), strides_);
      }
    }
    for_each_row(tensors, [&](int64_t part, float** starts) {
      for (const size_t place : weights) starts[kGradients + place] += part * width;
      (simd::loops->*fusion_.loops).backward({width, fusion_.constant, starts + 1}, starts[0], starts + kGradients);
    });
    for (const size_t place : weights) gradients[place] = gradients[place].sum(0);
    return gradients;
  }

  [[nodiscard]] std::vector<at::Tensor> backward_as_written(const at::Tensor& gradient,
                                                            std::vector<at::Tensor> kept) const {
    if (!kept[0].defined()) kept[0] = gradient.new_zeros(gradient.sizes()).requires_grad_();
    return gradients_as_written(written_, std::move(kept), gradient);
  }

 private:
  RowFusion fusion_;
  TensorFunction written_;
  std::vector<int64_t> strides_;  ///< Of the result. Gradients in that layout go back through views without a copy.
};

struct FusedRows : torch::autograd::Function<FusedRows> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                            const c10::intrusive_ptr<FusedCall>& call) {
    context->save_for_backward(call->to_keep(inputs));
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return call->forward(inputs);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& of_results) {
    const auto call = c10::static_intrusive_pointer_cast<FusedCall>(context->saved_data["call"].toCapsule());
    const std::vector<at::Tensor> kept = context->get_saved_variables();
    std::vector<size_t> wanted;
    for (size_t place = 0; place < kept.size(); ++place) {
      if (context->needs_input_grad(place)) wanted.push_back(place);
    }
    if (wanted.empty()) return torch::autograd::variable_list(kept.size() + 1);
    const at::Tensor& gradient = of_results[0];
    std::vector<at::Tensor> gradients = has_plain_floats(gradient) && !c10::GradMode::is_enabled()
                                            ? call->backward(gradient, kept, wanted)
                                            : call->backward_as_written(gradient, kept);
    gradients.emplace_back();  // For `call`.
    return gradients;
  }
};

}  // namespace

at::Tensor try_row_fusion(const RowFusion& fusion, at::TensorList inputs, const TensorFunction& written) {
  if (!suits_row_loops(fusion, inputs)) return {};
  return FusedRows::apply(inputs, c10::make_intrusive<FusedCall>(fusion, written));
}

}  // namespace lockstep::detail
