#include <lockstep/engine/predict.h>

#include <algorithm>

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/formats/safetensors.h>

namespace lockstep::detail {

Predictor::Predictor(DataParallelBase model, const LoaderBase& loader, Precision precision)
    : model_(std::move(model)),
      forward_(model_, precision),
      packing_trial_(model_, precision),
      modes_(model_.detail_module().modes()) {
  forward_.expect(Division::of(model_.world(), loader.detail_division()), {});
  model_.eval();
}

Predictor::~Predictor() {
  model_.detail_module().set_modes(modes_);
}

void Predictor::add(const MicroBatch<TensorTree>& batch) {
  const c10::NoGradGuard no_grad;
  packing_trial_.check(batch);
  TensorTree outputs;
  forward_.run(/*round=*/own_pieces_.size(), batch.rows, batch.has_tensors, [&] { outputs = batch.run(); });

  // A file's tensors have no order, so their places are their names there.
  Safetensors own;
  for (const auto& [name, output] : batch.rows > 0 ? outputs.leaves() : std::vector<NamedTensor>()) {
    if (output.dim() == 0) continue;
    if (output.size(0) != batch.rows) {
      fail("predict needs a row for each sample, but the output ", quote(name), " is ", describe(output), " for ",
           batch.rows, batch.packed ? " packed" : "",
           " samples. Give it a function that chooses or reshapes the outputs");
    }
    own.metadata[concat(own.tensors.size())] = name;
    own.tensors.emplace(concat(own.tensors.size()), forward_.as_prediction(output));
  }
  if (batch.rows > 0 && own.tensors.empty()) fail("predict got no output that has a row for each sample");
  own_pieces_.push_back(EncodedSafetensors(own).bytes());
}

void Predictor::end_batch(const AnyPieces& pieces) {
  for (const std::string& own : std::exchange(own_pieces_, {})) {
    for (const std::string& bytes : model_.world().labelled("predict").all_gather(own)) take_piece(bytes);
  }
  order_.insert(order_.end(), pieces.detail_order.begin(), pieces.detail_order.end());
}

void Predictor::take_piece(const std::string& bytes) {
  const Safetensors sent = decode_safetensors(bytes);
  if (sent.tensors.empty()) return;
  std::vector<std::string> names(sent.tensors.size());
  for (size_t place = 0; place < names.size(); ++place) names[place] = sent.metadata.at(concat(place));
  if (names_.empty()) names_ = names;
  if (names != names_)
    fail("predict got the outputs [", printable(join(names_)), "], and then [", printable(join(names)), ']');
  rows_ += sent.tensors.begin()->second.size(0);
  pieces_.resize(names.size());
  for (size_t place = 0; place < names.size(); ++place) {
    const at::Tensor& piece = pieces_[place].emplace_back(sent.tensors.at(concat(place)));
    if (const at::Tensor& first = pieces_[place].front(); first.sizes().slice(1) != piece.sizes().slice(1)) {
      fail("predict cannot join ", describe(first), " and ", describe(piece),
           ". Give it a function that pads or reduces the outputs to one shape");
    }
  }
}

TensorTree Predictor::finish(int64_t samples) {
  if (rows_ != samples)
    fail("predict got ", rows_, " rows for ", samples, " samples, so they would not line up. It cannot skip any");
  const at::Tensor places = std::ranges::is_sorted(order_) ? at::Tensor() : at::tensor(order_).argsort();
  TensorTree joined;
  for (size_t place = 0; place < names_.size(); ++place) {
    const at::Tensor rows = at::cat(std::exchange(pieces_[place], {}));
    joined.add(names_[place], places.defined() ? rows.index_select(0, places) : rows);
  }
  return names_ == std::vector<std::string>{""} ? joined[0] : joined;
}

}  // namespace lockstep::detail
