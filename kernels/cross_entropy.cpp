// LibTorch keeps the log-probabilities, and its backward pass makes two more tensors of their size. With a language
// model's vocabulary, those are the largest of the step.

#include <cmath>

#include <ATen/Parallel.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include <lockstep/kernels/as_written.h>
#include <lockstep/kernels/replacements.h>

namespace lockstep::detail {
namespace {

at::Tensor plain_cross_entropy(const at::Tensor& logits, const at::Tensor& targets, int64_t ignored) {
  return at::cross_entropy_loss(logits, targets, {}, at::Reduction::Mean, ignored);
}

bool suits_cross_entropy(const at::Tensor& logits, const at::Tensor& targets, int64_t ignored) {
  constexpr int64_t kFewestClasses = 128;
  if (simd::loops == nullptr || !has_plain_floats(logits) || logits.dim() != 2 || logits.size(1) < kFewestClasses ||
      !logits.is_contiguous() || !targets.defined() || !targets.is_cpu() || targets.scalar_type() != at::kLong ||
      !targets.sizes().equals({logits.size(0)})) {
    return false;
  }
  const auto classes = targets.accessor<const int64_t, 1>();
  for (int64_t row = 0; row < classes.size(0); ++row) {
    if (classes[row] != ignored && (classes[row] < 0 || classes[row] >= logits.size(1))) return false;
  }
  return true;
}

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  /// What is kept of each row.
  struct Softmax {
    float shift, sum, loss;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& logits,
                            const at::Tensor& targets, int64_t ignored) {
    const int64_t classes = logits.size(1);
    const at::Tensor kept = at::empty({logits.size(0), sizeof(Softmax) / sizeof(float)}, at::kFloat);
    auto* const rows = static_cast<Softmax*>(kept.mutable_data_ptr());
    const auto target = targets.accessor<const int64_t, 1>();
    at::parallel_for(0, logits.size(0), items_for_a_thread(classes), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float* const scores = logits.const_data_ptr<float>() + row * classes;
        const float shift = simd::loops->largest(scores, classes);
        const float sum = simd::loops->exponentials(scores, shift, 1, nullptr, classes);
        rows[row] = {shift, sum, target[row] == ignored ? 0 : shift - scores[target[row]] + std::log(sum)};
      }
    });
    double total = 0;
    double count = 0;
    for (int64_t row = 0; row < logits.size(0); ++row) {
      total += rows[row].loss;
      count += target[row] == ignored ? 0 : 1;
    }
    context->save_for_backward({logits, targets, kept});
    context->saved_data["ignored"] = ignored;
    context->saved_data["count"] = count;
    return at::empty({}, at::kFloat).fill_(total / count);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const at::Tensor& logits = saved[0];
    const int64_t ignored = context->saved_data["ignored"].toInt();
    if (c10::GradMode::is_enabled()) {  // The gradient is to be differentiated in turn.
      const auto written = [&](at::TensorList inputs) { return plain_cross_entropy(inputs[0], saved[1], ignored); };
      return {gradients_as_written(written, {logits}, gradients[0])[0], {}, {}};
    }
    const int64_t classes = logits.size(1);
    const auto target = saved[1].accessor<const int64_t, 1>();
    const auto* const rows = static_cast<const Softmax*>(saved[2].const_data_ptr());
    const auto share = static_cast<float>(gradients[0].item<double>() / context->saved_data["count"].toDouble());
    const at::Tensor result = at::empty_like(logits);
    at::parallel_for(0, logits.size(0), items_for_a_thread(classes), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const bool counts = target[row] != ignored;
        float* const slopes = result.mutable_data_ptr<float>() + row * classes;
        simd::loops->exponentials(logits.const_data_ptr<float>() + row * classes, rows[row].shift,
                                  counts ? share / rows[row].sum : 0, slopes, classes);
        if (counts) slopes[target[row]] -= share;
      }
    });
    return {result, {}, {}};
  }
};

}  // namespace

at::Tensor mean_cross_entropy(const at::Tensor& logits, const at::Tensor& targets, int64_t ignored) {
  if (!suits_cross_entropy(logits, targets, ignored)) return plain_cross_entropy(logits, targets, ignored);
  ++replaced_calls;
  return CrossEntropy::apply(logits, targets, ignored);
}

}  // namespace lockstep::detail
