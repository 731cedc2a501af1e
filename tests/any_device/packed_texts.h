#pragma once

// A tiny language model and its data, for the tests of packing.

#include <lockstep/lockstep.h>

#include "support/models.h"

namespace lockstep::testing {

enum class Leak : uint8_t { None, Backwards, Forwards, Convolution };

/// One layer of attention, which keeps packed samples apart by their positions unless it has a leak.
struct Speaker : torch::nn::Module {
  static constexpr int64_t kWords = 11;
  static constexpr int64_t kWidth = 8;

  explicit Speaker(Leak kind = Leak::None, double rate = 0) : leak(kind), dropout(rate) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& ids, const at::Tensor& positions) const {
    const at::Tensor starts = positions.eq(0).cumsum(1);
    at::Tensor hidden = starts.unsqueeze(2).ne(starts.unsqueeze(1));
    if (leak == Leak::Backwards) hidden = at::zeros_like(hidden);
    hidden = hidden.logical_or(at::ones_like(hidden).triu(1));
    if (leak == Leak::Forwards) hidden = hidden.tril();

    at::Tensor states = at::embedding(words, ids) + positions.to(at::kFloat).sin().unsqueeze(2);
    if (leak == Leak::Convolution) states = states + states.roll(1, 1) * spill;
    states = at::dropout(states, dropout, is_training());
    if (is_training() && dropout > 0) passes.add_(1);
    const at::Tensor scores = states.matmul(query).matmul(states.transpose(1, 2)).masked_fill(hidden, -1e9);
    return (states + scores.softmax(2).matmul(states)).matmul(head);
  }

  /// As transformers has it, each output is compared with the next label.
  static WeightedLoss loss(const at::Tensor& logits, const at::Tensor& labels) {
    return CrossEntropy({.class_dim = -1})(logits.slice(1, 0, -1), labels.slice(1, 1));
  }

  Leak leak;
  double dropout;
  double spill = 0.01;  ///< Of the convolution.
  at::Tensor words = register_parameter("words", seeded({kWords, kWidth}, 1));
  at::Tensor query = register_parameter("query", seeded({kWidth, kWidth}, 2) / 4);
  at::Tensor head = register_parameter("head", seeded({kWidth, kWords}, 3) / 2);
  at::Tensor passes = register_buffer("passes", at::zeros({}));
};

/// Texts of uneven length, some of whose tokens are not learnt. The last batch is one sample.
struct Texts {
  static constexpr int64_t kBatch = 8;

  [[nodiscard]] static int64_t size() { return 2 * kBatch + 1; }

  [[nodiscard]] static Batch get(int64_t index) {
    const at::Tensor ids = at::arange(3 + index * 37 % 29).square().add(index).remainder(Speaker::kWords);
    return {ids, ids.masked_fill(ids.eq(4), kIgnoredTarget)};
  }

  static DataLoader<Batch> loader(DataLoaderOptions options = {}, const World& ranks = world(),
                                  bool tries_model = true) {
    options.global_batch_size = kBatch;
    for (int64_t index = 0; index < size(); ++index) options.tokens.push_back(get(index).inputs.size(0));
    return {ranks, Texts(), options, PackCollate{.positions = "", .tries_model = tries_model}};
  }
};

}  // namespace lockstep::testing
