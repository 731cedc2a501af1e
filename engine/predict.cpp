#include <lockstep/engine/predict.h>

#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/formats/safetensors.h>

namespace lockstep::detail {

Predictor::Predictor(DataParallelBase model, Precision precision)
    : model_(std::move(model)), forward_(model_, precision), modes_(model_.detail_module().modes()) {
  forward_.expect({});
  model_.eval();
}

Predictor::~Predictor() {
  model_.detail_module().set_modes(modes_);
}

void Predictor::add(const MicroBatch<TensorTree>& batch) {
  const c10::NoGradGuard no_grad;
  TensorTree outputs;
  forward_.run(batch.rows, batch.has_tensors, [&] { outputs = batch.run(); });

  // A file's tensors have no order, so their places are their names there.
  Safetensors own;
  for (const auto& [name, output] : batch.rows > 0 ? outputs.leaves() : std::vector<NamedTensor>()) {
    if (output.dim() == 0) continue;
    if (output.size(0) != batch.rows) {
      fail("predict needs a row for each sample, but the output ", quote(name), " is ", describe(output), " for ",
           batch.rows, " samples. Give it a function that chooses or reshapes the outputs");
    }
    own.metadata[concat(own.tensors.size())] = name;
    own.tensors.emplace(concat(own.tensors.size()), forward_.as_prediction(output));
  }
  if (batch.rows > 0 && own.tensors.empty()) fail("predict got no output that has a row for each sample");

  for (const std::string& bytes : model_.world().labelled("predict").all_gather(EncodedSafetensors(own).bytes())) {
    const Safetensors share = decode_safetensors(bytes);
    if (share.tensors.empty()) continue;
    std::vector<std::string> names(share.tensors.size());
    for (size_t place = 0; place < names.size(); ++place) names[place] = share.metadata.at(concat(place));
    if (names_.empty()) names_ = names;
    if (names != names_)
      fail("predict got the outputs [", printable(join(names_)), "], and then [", printable(join(names)), ']');
    pieces_.resize(names.size());
    for (size_t place = 0; place < names.size(); ++place) {
      const at::Tensor& piece = pieces_[place].emplace_back(share.tensors.at(concat(place)));
      if (const at::Tensor& first = pieces_[place].front(); first.sizes().slice(1) != piece.sizes().slice(1)) {
        fail("predict cannot join ", describe(first), " and ", describe(piece),
             ". Give it a function that pads or reduces the outputs to one shape");
      }
    }
  }
}

TensorTree Predictor::finish(int64_t samples) {
  TensorTree joined;
  for (size_t place = 0; place < names_.size(); ++place)
    joined.add(names_[place], at::cat(std::exchange(pieces_[place], {})));
  if (joined.sample_count() != samples)
    fail("predict got ", joined.sample_count(), " rows for ", samples,
         " samples, so they would not line up. It cannot skip any");
  return names_ == std::vector<std::string>{""} ? joined[0] : joined;
}

}  // namespace lockstep::detail
