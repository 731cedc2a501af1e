#include <cmath>

#include <lockstep/core/blocks.h>
#include <lockstep/core/error.h>
#include <lockstep/models/recompute.h>

#include "gpt/model.h"

namespace gpt {
namespace {

using torch::nn::Module;

constexpr double kDeviation = 0.02;

Module& child(Module& parent, const std::string& name) {
  return *parent.register_module(name, std::make_shared<Module>());
}

at::Tensor add_embedding(Module& parent, const std::string& name, int64_t count, int64_t width) {
  return child(parent, name).register_parameter("weight", at::empty({count, width}).normal_(0, kDeviation));
}

}  // namespace

Model::Model(const Shape& shape, double dropout, bool recomputes)
    : shape_(shape), dropout_(dropout), recomputes_(recomputes) {
  if (shape.width % shape.heads != 0) {
    throw lockstep::Error("the width, ", shape.width, ", must be a multiple of the number of heads, ", shape.heads);
  }
  if (!(dropout >= 0 && dropout < 1)) throw lockstep::Error("the dropout must be from 0 to below 1, not ", dropout);
  const int64_t width = shape.width;
  const auto add = [](Module& parent, const std::string& name, const at::Tensor& weight) {
    Module& layer = child(parent, name);
    return Weights{layer.register_parameter("weight", weight),
                   layer.register_parameter("bias", at::zeros({weight.size(-1)}))};
  };
  const auto matrix = [](int64_t in, int64_t out, double deviation) {
    return at::empty({in, out}).normal_(0, deviation);
  };
  // The residual stream's variance must not grow with the depth.
  const double out_deviation = kDeviation / std::sqrt(2.0 * static_cast<double>(shape.layers));

  Module& transformer = child(*this, "transformer");
  token_embedding_ = add_embedding(transformer, "wte", shape.vocabulary, width);
  position_embedding_ = add_embedding(transformer, "wpe", shape.context, width);
  lockstep::block_built(transformer);
  Module& layers = child(transformer, "h");
  for (int64_t index = 0; index < shape.layers; ++index) {
    Module& layer = child(layers, std::to_string(index));
    Block& block = blocks_.emplace_back();
    block.attention_norm = add(layer, "ln_1", at::ones({width}));
    Module& attention = child(layer, "attn");
    block.attention_in = add(attention, "c_attn", matrix(width, 3 * width, kDeviation));
    block.attention_out = add(attention, "c_proj", matrix(width, width, out_deviation));
    block.mlp_norm = add(layer, "ln_2", at::ones({width}));
    Module& mlp = child(layer, "mlp");
    block.mlp_in = add(mlp, "c_fc", matrix(width, 4 * width, kDeviation));
    block.mlp_out = add(mlp, "c_proj", matrix(4 * width, width, out_deviation));
    lockstep::block_built(layer);
  }
  final_norm_ = add(transformer, "ln_f", at::ones({width}));
}

void Model::pretty_print(std::ostream& stream) const {
  stream << "GPT-2(heads=" << shape_.heads << ", norm_epsilon=" << shape_.norm_epsilon << ')';
}

at::Tensor Model::normalise(const at::Tensor& states, const Weights& norm) const {
  return at::layer_norm(states, {shape_.width}, norm.weight, norm.bias, shape_.norm_epsilon);
}

at::Tensor Model::drop(const at::Tensor& states) const {
  return at::dropout(states, dropout_, is_training());
}

at::Tensor Model::attend(const at::Tensor& states, const Block& block, int64_t batch) const {
  const std::vector<at::Tensor> parts = at::addmm(block.attention_in.bias, states, block.attention_in.weight)
                                            .view({batch, -1, 3, shape_.heads, shape_.width / shape_.heads})
                                            .unbind(2);
  const at::Tensor mixed =
      at::scaled_dot_product_attention(parts[0].transpose(1, 2), parts[1].transpose(1, 2), parts[2].transpose(1, 2), {},
                                       is_training() ? dropout_ : 0, /*is_causal=*/true);
  return at::addmm(block.attention_out.bias, mixed.transpose(1, 2).reshape({-1, shape_.width}),
                   block.attention_out.weight);
}

at::Tensor Model::run_block(const at::Tensor& states, const Block& block, int64_t batch) const {
  const at::Tensor attended = states + drop(attend(normalise(states, block.attention_norm), block, batch));
  const at::Tensor hidden = at::addmm(block.mlp_in.bias, normalise(attended, block.mlp_norm), block.mlp_in.weight);
  return attended + drop(at::addmm(block.mlp_out.bias, at::gelu(hidden, "tanh"), block.mlp_out.weight));
}

at::Tensor Model::forward(const at::Tensor& tokens) const {
  const int64_t batch = tokens.size(0);
  const int64_t time = tokens.size(1);
  at::Tensor states =
      drop(at::embedding(token_embedding_, tokens) + position_embedding_.narrow(0, 0, time)).flatten(0, 1);
  for (const Block& block : blocks_) {
    const auto run = [this, &block, batch](const at::Tensor& inputs) { return run_block(inputs, block, batch); };
    states = recomputes_ ? lockstep::recompute(run, states) : run(states);
  }
  return normalise(states, final_norm_).mm(token_embedding_.t()).view({batch, time, shape_.vocabulary});
}

std::vector<int64_t> sample(const Model& model, std::vector<int64_t> prompt, int64_t count) {
  constexpr int64_t kChoices = 40;
  constexpr double kTemperature = 0.8;
  const at::NoGradGuard no_grad;
  const at::Device device = model.parameters().front().device();
  for (; count > 0; --count) {
    const at::Tensor recent = at::tensor(prompt).slice(0, -model.shape().context).unsqueeze(0);
    const at::Tensor logits = model.forward(recent.to(device))[0][-1].cpu();
    const auto [scores, tokens] = logits.topk(std::min(kChoices, logits.size(0)));
    prompt.push_back(tokens[scores.div(kTemperature).softmax(0).multinomial(1).item<int64_t>()].item<int64_t>());
  }
  return prompt;
}

}  // namespace gpt
