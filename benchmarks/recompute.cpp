// distilgpt2 at its whole context, with and without recomputation. recompute.py runs it.

#include <malloc.h>

#include <chrono>
#include <iostream>

#include <nlohmann/json.hpp>

#include <lockstep/lockstep.h>

#include "gpt/model.h"

namespace {

constexpr gpt::Shape kDistilGpt2{.layers = 6, .heads = 12, .width = 768, .context = 1024, .vocabulary = 50257};

double allocated_mebibytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd) / 0x1p20;
}

struct Contender {
  lockstep::DataParallelBase model;
  std::function<at::Tensor(const at::Tensor&)> logits;
  lockstep::AdamW optimizer{model, {.lr = 1e-5}};

  /// What the graph of `loss_of(logits)` keeps.
  double kept_mebibytes(const at::Tensor& tokens, const std::function<at::Tensor(const at::Tensor&)>& loss_of) const {
    const double before = allocated_mebibytes();
    const at::Tensor loss = loss_of(logits(tokens));
    return allocated_mebibytes() - before;
  }

  double step_milliseconds(const at::Tensor& tokens, uint64_t seed) {
    model.world().set_seed(seed);
    const auto start = std::chrono::steady_clock::now();
    const lockstep::WeightedLoss loss = gpt::next_token_loss(logits(tokens), tokens.roll(-1));
    model.backward(loss.mean, 1);
    optimizer.step();
    optimizer.zero_grad();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
};

Contender make_contender(const lockstep::World& world, const std::filesystem::path& exported, bool recomputes) {
  world.set_seed(0);
  if (exported.empty()) {
    const lockstep::DataParallel model(world, std::make_shared<gpt::Model>(kDistilGpt2, 0, recomputes));
    return {model, [model](const at::Tensor& tokens) { return model(tokens); }};
  }
  const lockstep::DataParallel model(world, lockstep::ExportedModel(exported, {.recompute = recomputes}));
  return {model, [model](const at::Tensor& tokens) -> at::Tensor { return model(tokens)["logits"]; }};
}

}  // namespace

int main(int argc, char** argv) {
  std::filesystem::path exported;
  int64_t rounds = 5;
  lockstep::Flags flags("Prints the activations' memory and the steps' times as JSON, without and with recomputation.");
  flags.add("--exported", exported, "A .pt2 file, in place of the example's model");
  flags.add("--rounds", rounds, "Timed steps of each", 1);
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    std::array contenders{make_contender(world, exported, false), make_contender(world, exported, true)};
    const at::Tensor tokens = at::randint(kDistilGpt2.vocabulary, {1, kDistilGpt2.context}, at::kLong);
    nlohmann::json figures;
    for (int64_t round = 0; round <= rounds; ++round) {
      for (size_t turn = 0; turn < contenders.size(); ++turn) {
        const size_t which = (turn + round) % contenders.size();
        const double time = contenders.at(which).step_milliseconds(tokens, round);
        if (round > 0) figures["ms"][which].push_back(time);
      }
    }
    for (const Contender& each : contenders) {
      figures["blocks"].push_back(each.kept_mebibytes(tokens, [](const at::Tensor& logits) { return logits.sum(); }));
      figures["with_loss"].push_back(each.kept_mebibytes(
          tokens, [&](const at::Tensor& logits) { return gpt::next_token_loss(logits, tokens).mean; }));
    }
    figures["same_bits"] =
        std::ranges::equal(contenders[0].model.parameters(), contenders[1].model.parameters(), at::equal);
    std::cout << figures << '\n';
  });
}
