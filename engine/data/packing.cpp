#include <lockstep/engine/data/packing.h>

#include <ATen/ops/arange.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/engine/data/for_each_tensor.h>

namespace lockstep {
namespace {

/// Its first input, once all its tensors are known to be as long as that.
at::Tensor tokens_of(Batch& sample) {
  const std::vector<NamedTensor> arguments = sample.arguments().leaves();
  at::Tensor tokens = arguments.empty() ? at::Tensor() : arguments.front().tensor;
  if (!tokens.defined() || tokens.dim() == 0)
    detail::fail("PackCollate needs a sequence as each sample's first input, but got ", detail::describe(tokens));
  detail::for_each_tensor(sample, [&](const at::Tensor& tensor) {
    if (tensor.dim() > 0 && tensor.size(0) == tokens.size(0)) return;
    detail::fail("PackCollate needs a value for each token, but a sample of ", tokens.size(0), " tokens has ",
                 detail::describe(tensor), ". Use PadCollate");
  });
  return tokens;
}

bool are_labels_of(const at::Tensor& targets, const at::Tensor& tokens, int64_t ignored) {
  return targets.sizes() == tokens.sizes() && targets.eq(tokens).logical_or(targets.eq(ignored)).all().item<bool>();
}

void ignore_first_target(at::Tensor& targets, const at::Tensor& tokens, const PackCollate& options) {
  if (options.ignored_target < 0 && !targets.is_signed()) {
    detail::fail("PackCollate cannot put ", options.ignored_target, " into ", detail::describe(targets),
                 ". Convert it to int64");
  }
  if (!options.model_shifts_targets && !are_labels_of(targets, tokens, options.ignored_target)) {
    detail::fail(
        "a sample's targets are not its own tokens, so PackCollate cannot tell whether the model shifts them. ",
        "Set its model_shifts_targets to false if each output is compared with the target at its own place, ",
        "or to true if with the next");
  }
  targets = targets.clone();
  targets.slice(0, 0, 1).fill_(options.ignored_target);
}

}  // namespace

Batch PackCollate::detail_pack(std::vector<Batch> samples) const {
  Packing packing{.tries_model = tries_model};
  for (Batch& sample : samples) {
    if (!sample.targets.defined() && sample.fields.contains("labels")) sample = Batch::from_fields(sample.arguments());
    const at::Tensor tokens = tokens_of(sample);
    packing.lengths.push_back(tokens.size(0));
    if (sample.targets.defined() && model_shifts_targets.value_or(true))
      ignore_first_target(sample.targets, tokens, *this);
    if (!sample.fields.contains(positions))
      sample.fields.add(positions, at::arange(tokens.size(0), tokens.options().dtype(at::kLong)));
  }
  Batch packed = detail::join_in_one_row(samples);
  packed.packing = std::move(packing);
  return packed;
}

}  // namespace lockstep
