#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <torch/nn/module.h>

#include <lockstep/engine/loss.h>

namespace gpt {

/// By default, a small model of bytes.
struct Shape {
  int64_t layers = 4;
  int64_t heads = 4;
  int64_t width = 128;
  int64_t context = 64;
  int64_t vocabulary = 256;
  double norm_epsilon = 1e-5;
};

/// GPT-2, with the parameter names and shapes of Hugging Face's GPT2LMHeadModel. The head is the token embedding.
class Model : public torch::nn::Module {
 public:
  explicit Model(const Shape& shape, double dropout = 0, bool recomputes = false);

  /// From tokens [batch, time] to the logits of each one's successor, [batch, time, vocabulary].
  [[nodiscard]] at::Tensor forward(const at::Tensor& tokens) const;

  [[nodiscard]] const Shape& shape() const { return shape_; }

  /// What the parameters' shapes do not show. Ranks and resumes compare it as the model's graph.
  void pretty_print(std::ostream& stream) const override;

 private:
  struct Weights {
    at::Tensor weight, bias;
  };

  struct Block {
    Weights attention_norm, attention_in, attention_out, mlp_norm, mlp_in, mlp_out;
  };

  [[nodiscard]] at::Tensor normalise(const at::Tensor& states, const Weights& norm) const;
  [[nodiscard]] at::Tensor attend(const at::Tensor& states, const Block& block, int64_t batch) const;
  [[nodiscard]] at::Tensor run_block(const at::Tensor& states, const Block& block, int64_t batch) const;
  [[nodiscard]] at::Tensor drop(const at::Tensor& states) const;

  Shape shape_;
  double dropout_;
  bool recomputes_;
  at::Tensor token_embedding_, position_embedding_;
  std::vector<Block> blocks_;
  Weights final_norm_;
};

/// The mean cross entropy of a model's logits, weighted by the tokens.
inline lockstep::WeightedLoss next_token_loss(const at::Tensor& logits, const at::Tensor& targets) {
  return lockstep::cross_entropy(logits.flatten(0, 1), targets.flatten());
}

/// `prompt` and `count` more tokens, each drawn from the model's likeliest 40.
std::vector<int64_t> sample(const Model& model, std::vector<int64_t> prompt, int64_t count);

}  // namespace gpt
