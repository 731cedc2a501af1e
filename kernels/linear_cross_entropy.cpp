// A chunk of rows meets the vocabulary block by block, and its softmax is a running one, as in flash attention. The
// gradients are taken at once, while a block is in the cache, and backward only scales them. The weight's gradient
// needs the finished softmax, so for that a chunk keeps its blocks.
//
// A row's own class is left out of the blocks and treated by itself, in float32. So a probability near 1 loses nothing
// when 1 is taken from it, whatever the type of the products.

#include <lockstep/kernels/linear_cross_entropy.h>

#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include <lockstep/core/autocast.h>
#include <lockstep/core/widen.h>
#include <lockstep/kernels/as_written.h>
#include <lockstep/kernels/narrow_product.h>
#include <lockstep/kernels/replacements.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

constexpr float kLowestLogit = std::numeric_limits<float>::lowest();

at::Tensor whole_logits(const at::Tensor& features, const OutputLayer& layer) {
  const at::ScalarType type = features.scalar_type();
  const at::Tensor bias = layer.bias.defined() ? layer.bias.to(type) : layer.bias;
  const at::Tensor logits = at_least_float32(at::linear(features, layer.weight.to(type), bias)).mul(layer.scale);
  return layer.cap ? logits.tanh().mul(*layer.cap) : logits;
}

/// Caps the logits in place, and returns the slopes of that. Without a cap they are undefined.
at::Tensor cap_logits(const at::Tensor& logits, std::optional<double> cap) {
  if (!cap) return {};
  at::Tensor slopes = logits.tanh_().square().mul_(-*cap).add_(*cap);
  logits.mul_(*cap);
  return slopes;
}

/// Replaces each logit with exp(logit - shift). Returns a column of the rows' shifts, and one of their sums.
std::pair<at::Tensor, at::Tensor> exponentiate_rows(const at::Tensor& logits) {
  if (simd::loops == nullptr || !has_host_floats(logits)) {
    const at::Tensor shifts = logits.amax(1, true).clamp_min_(kLowestLogit);
    return {shifts, logits.sub_(shifts).exp_().sum(1, true)};
  }
  const int64_t classes = logits.size(1);
  const at::Tensor found = at::empty({2, logits.size(0), 1}, at::kFloat);
  auto* const shifts = found.mutable_data_ptr<float>();
  auto* const sums = shifts + logits.size(0);
  auto* const first = logits.mutable_data_ptr<float>();
  at::parallel_for(0, logits.size(0), items_for_a_thread(classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* const values = first + row * classes;
      shifts[row] = std::max(simd::loops->largest(values, classes), kLowestLogit);
      sums[row] = simd::loops->exponentials(values, shifts[row], 1, values, classes);
    }
  });
  return {found[0], found[1]};
}

/// The losses of some rows, and the gradients of their sum. It runs without autograd and autocast.
class ChunkedLoss {
 public:
  /// `rows` have the type of all sums. The layer's scale is in them and in its bias already. Where no gradient of the
  /// rows, the weight or the bias is `wanted`, that one stays undefined.
  ChunkedLoss(const at::Tensor& rows, OutputLayer layer, at::ScalarType product_type, std::array<bool, 3> wanted)
      : rows_(rows), layer_(std::move(layer)), product_type_(product_type), keeps_blocks_(wanted[1] || wanted[2]) {
    if (wanted[0]) rows_gradient_ = at::zeros(rows.sizes(), rows.options());
    if (wanted[1]) weight_gradient_ = at::zeros(layer_.weight.sizes(), rows.options());
    if (wanted[2]) bias_gradient_ = at::zeros(layer_.bias.sizes(), rows.options());
  }

  /// A column, with 0 for each ignored row.
  at::Tensor losses(const at::Tensor& targets, int64_t ignored) {
    HeldStorages held;
    held.add(layer_.weight);
    const int64_t count = rows_.size(0);
    at::Tensor all = at::zeros({count, 1}, rows_.options());
    const int64_t chunks = (count + most_rows() - 1) / most_rows();
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const auto part = [&](const at::Tensor& whole) {
        return whole.defined() ? whole.slice(0, count * chunk / chunks, count * (chunk + 1) / chunks) : whole;
      };
      add_chunk(part(rows_), part(targets), ignored, part(all), part(rows_gradient_));
    }
    return all;
  }

  [[nodiscard]] std::vector<c10::IValue> gradients() const {
    return {rows_gradient_, weight_gradient_, bias_gradient_};
  }

 private:
  /// Some classes, for the rows of a chunk.
  struct Block {
    int64_t first;
    at::Tensor terms;   ///< exp(logit - the row's largest), times the cap's slope. It is 0 at the row's own class.
    at::Tensor shifts;  ///< That largest logit, less the own class's.
    at::Tensor places;  ///< Of the own class, if the block `has_own`.
    at::Tensor has_own;
  };

  // A processor's blocks stay in its cache. A GPU's are large enough to repay their launches.
  [[nodiscard]] int64_t most_rows() const { return (rows_.is_cpu() ? 512 : 2048) / (keeps_blocks_ ? 2 : 1); }
  [[nodiscard]] int64_t most_classes() const { return int64_t{rows_.is_cpu() ? 1024 : 8192} * (keeps_blocks_ ? 2 : 1); }

  [[nodiscard]] at::Tensor classes_from(int64_t first, const at::Tensor& whole) const {
    return whole.slice(0, first, first + most_classes());
  }

  /// No GradScaler has scaled these. So for float16 each row is divided by its sum, after which the product is a
  /// weighted mean, which neither overflows nor vanishes.
  [[nodiscard]] at::Tensor gradient_product(const at::Tensor& slopes, const at::Tensor& right) const {
    if (product_type_ != at::kHalf) return narrow_product(slopes.to(product_type_), right);
    const at::Tensor sums = slopes.abs().sum(1, true).clamp_min_(std::numeric_limits<float>::min());
    return narrow_product(slopes.div(sums).to(at::kHalf), right).mul(sums);
  }

  /// `losses` and any `gradient` start as zeros. The former is the running log of the sum of exp(logit - own logit),
  /// and the latter the gradient of that.
  void add_chunk(const at::Tensor& rows, const at::Tensor& targets, int64_t ignored, const at::Tensor& losses,
                 const at::Tensor& gradient) const {
    const at::Tensor is_ignored = targets.eq(ignored);
    const at::Tensor classes = targets.masked_fill(is_ignored, 0);
    const at::Tensor own_weights = layer_.weight.index_select(0, classes).to(rows.scalar_type());
    const at::Tensor own = rows.mul(own_weights).sum(1, true);
    if (layer_.bias.defined()) own.add_(layer_.bias.index_select(0, classes).unsqueeze(1));
    const at::Tensor own_cap_slopes = cap_logits(own, layer_.cap);
    own.masked_fill_(is_ignored.unsqueeze(1), INFINITY);  // It is certain, and so has no loss and no gradient.

    const at::Tensor factors = rows.to(product_type_);
    std::vector<Block> kept;
    for (int64_t first = 0; first < layer_.weight.size(0); first += most_classes()) {
      const at::Tensor weights = classes_from(first, layer_.weight);
      const at::Tensor bias = layer_.bias.defined() ? classes_from(first, layer_.bias).to(product_type_) : at::Tensor();
      const at::Tensor terms = narrow_product(factors, weights.t(), bias).to(rows.scalar_type()).contiguous();
      const at::Tensor cap_slopes = cap_logits(terms, layer_.cap);
      const at::Tensor offsets = classes.sub(first).unsqueeze(1);
      Block block{.first = first, .terms = terms, .places = offsets.clamp(0, terms.size(1) - 1)};
      block.has_own = block.places.eq(offsets);
      terms.scatter_add_(1, block.places, at::zeros_like(own).masked_fill_(block.has_own, -INFINITY));

      const auto [shifts, sums] = exponentiate_rows(terms);
      if (cap_slopes.defined()) terms.mul_(cap_slopes);
      block.shifts = shifts.sub(own);
      const at::Tensor total = losses.logaddexp(sums.log().add_(block.shifts));
      if (gradient.defined()) {
        gradient.mul_(losses.sub(total).exp_());
        gradient.addcmul_(gradient_product(terms, weights), block.shifts.sub(total).exp_());
      }
      losses.copy_(total);
      if (keeps_blocks_) kept.push_back(std::move(block));
    }

    const at::Tensor own_slopes = losses.neg().expm1_();
    if (own_cap_slopes.defined()) own_slopes.mul_(own_cap_slopes);
    if (gradient.defined()) gradient.addcmul_(own_weights, own_slopes);
    for (const Block& block : kept) {
      block.terms.mul_(block.shifts.sub(losses).exp_()).scatter_add_(1, block.places, own_slopes.mul(block.has_own));
      if (weight_gradient_.defined())
        classes_from(block.first, weight_gradient_).add_(gradient_product(block.terms.t(), factors));
      if (bias_gradient_.defined()) classes_from(block.first, bias_gradient_).add_(block.terms.sum(0));
    }
  }

  at::Tensor rows_;
  OutputLayer layer_;
  at::ScalarType product_type_;
  bool keeps_blocks_;
  at::Tensor rows_gradient_, weight_gradient_, bias_gradient_;
};

/// A column of each row's loss. Only their mean may be used, so that all rows that count get the same gradient.
struct RowLosses : torch::autograd::Function<RowLosses> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, const at::Tensor& targets, int64_t ignored,
                            std::optional<double> cap, at::ScalarType product_type, bool has_gradients) {
    const OutputLayer layer{.weight = weight, .bias = bias.value_or(at::Tensor()), .cap = cap};
    const auto wants = [&](const at::Tensor& input) { return has_gradients && input.requires_grad(); };
    ChunkedLoss chunked(rows, layer, product_type, {wants(rows), wants(weight), wants(layer.bias)});
    at::Tensor losses = chunked.losses(targets, ignored);
    context->save_for_backward({rows, weight, layer.bias, targets});
    context->saved_data["gradients"] = c10::ivalue::Tuple::create(chunked.gradients());
    context->saved_data["ignored"] = ignored;
    context->saved_data["cap"] = cap;
    return losses;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& given) {
    constexpr size_t kArguments = 8;
    const c10::IValue taken = std::exchange(context->saved_data["gradients"], {});
    // A second backward pass finds them gone.
    torch::autograd::variable_list results = taken.isNone() || c10::GradMode::is_enabled()
                                                 ? differentiate_whole(*context, given[0])
                                                 : scale_gradients(taken.toTupleRef().elements(), given[0]);
    results.resize(kArguments);
    return results;
  }

  static torch::autograd::variable_list scale_gradients(c10::ArrayRef<c10::IValue> of_sum, const at::Tensor& given) {
    const at::Tensor share = given.sum(at::kDouble).div(given.count_nonzero().clamp_min(1));
    torch::autograd::variable_list results;
    for (const c10::IValue& gradient : of_sum)
      results.push_back(gradient.toTensor().defined() ? gradient.toTensor().mul_(share) : at::Tensor());
    return results;
  }

  static torch::autograd::variable_list differentiate_whole(torch::autograd::AutogradContext& context,
                                                            const at::Tensor& given) {
    const auto written = [&](at::TensorList inputs) {
      const OutputLayer layer{inputs[1], inputs[2], 1, context.saved_data["cap"].toOptional<double>()};
      return at::cross_entropy_loss(whole_logits(inputs[0], layer), inputs[3], {}, at::Reduction::None,
                                    context.saved_data["ignored"].toInt());
    };
    return gradients_as_written(written, context.get_saved_variables(), given.flatten());
  }
};

/// LibTorch computes whatever else there is, or says what is wrong with it.
bool suits_chunks(const at::Tensor& features, const OutputLayer& layer, const at::Tensor& targets) {
  const auto is_plain = [&](const at::Tensor& tensor, int64_t dimensions) {
    return tensor.dim() == dimensions && tensor.is_floating_point() && tensor.layout() == at::kStrided &&
           tensor.device() == targets.device() && !has_tangent(tensor);
  };
  const auto& [weight, bias, scale, cap] = layer;
  return is_plain(features, 2) && is_plain(weight, 2) && weight.numel() > 0 && weight.size(1) == features.size(1) &&
         (!bias.defined() || (is_plain(bias, 1) && bias.size(0) == weight.size(0))) &&
         targets.scalar_type() == at::kLong && targets.sizes().equals({features.size(0)});
}

/// The rows that are not ignored, on `device`.
at::Tensor counted_rows(const at::Tensor& host_targets, int64_t ignored, int64_t classes, at::Device device) {
  const auto targets = host_targets.accessor<const int64_t, 1>();
  const at::Tensor places = at::empty({targets.size(0)}, at::dtype(at::kLong).pinned_memory(!device.is_cpu()));
  auto* const place = places.mutable_data_ptr<int64_t>();
  int64_t count = 0;
  for (int64_t row = 0; row < targets.size(0); ++row) {
    if (targets[row] == ignored) continue;
    TORCH_CHECK_INDEX(targets[row] >= 0 && targets[row] < classes, "Target ", targets[row], " is out of bounds.");
    place[count++] = row;
  }
  return places.narrow(0, 0, count).to(device, at::kLong, /*non_blocking=*/true);
}

}  // namespace

at::Tensor mean_linear_cross_entropy(const at::Tensor& features, const OutputLayer& layer, const at::Tensor& targets,
                                     const at::Tensor& host_targets, int64_t ignored) {
  if (!suits_chunks(features, layer, targets))
    return mean_cross_entropy(whole_logits(features, layer), targets, ignored);
  const at::Device device = features.device();
  const bool autocasts = at::autocast::is_autocast_enabled(device.type()) && features.scalar_type() != at::kDouble;
  const at::ScalarType product_type =
      autocasts ? at::autocast::get_autocast_dtype(device.type()) : features.scalar_type();
  const Autocast types_as_named(device, Precision::Float32);

  at::Tensor rows = features;
  at::Tensor classes = targets;
  if (host_targets.defined()) {
    const at::Tensor places = counted_rows(host_targets, ignored, layer.weight.size(0), device);
    rows = rows.index_select(0, places);
    classes = classes.index_select(0, places);
  }
  const auto scaled = [&](const at::Tensor& term) { return at_least_float32(term).mul(layer.scale); };
  const std::optional<at::Tensor> bias = layer.bias.defined() ? std::optional(scaled(layer.bias)) : std::nullopt;
  const at::Tensor losses = RowLosses::apply(scaled(rows), layer.weight, bias, classes, ignored, layer.cap,
                                             product_type, c10::GradMode::is_enabled());
  // LibTorch's own mean is NaN for no rows, and shows a trainer what it has divided by.
  return at::nll_loss(losses.neg(), classes.eq(ignored).to(at::kLong), {}, at::Reduction::Mean, /*ignore_index=*/1);
}

}  // namespace lockstep::detail
