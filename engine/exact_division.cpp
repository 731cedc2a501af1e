// Exact mode's Division: pieces of a fixed size, whose results do not depend on which rank computes them.

#include <algorithm>

#include <ATen/Parallel.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <lockstep/core/generators.h>
#include <lockstep/core/log.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/exact/piece_buffers.h>
#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/dealt_division.h>
#include <lockstep/engine/supervised.h>

namespace lockstep::detail {
namespace {

class ExactDivision final : public DealtDivision {
 public:
  ExactDivision(const World& world, const DataLoaderOptions& options, bool packs)
      : DealtDivision(world, options),
        mode_(world.exact().value()),
        group_(&Dispatch::group(world)),
        device_(world.device()),
        packs_(packs) {
    if (most_rows_ < mode_.piece_size) {
      fail("DataLoader's micro_batch_size is ", most_rows_, ", but exact mode computes pieces of ", mode_.piece_size,
           " rows. Leave it out, or make the pieces smaller");
    }
  }

  [[nodiscard]] std::vector<int64_t> piece_sizes(int64_t rows) const override {
    if (packs_) return {0, 1};
    return {std::min(rows, mode_.piece_size), most_tokens_ < INT64_MAX ? 1 : rows % mode_.piece_size};
  }

  [[nodiscard]] AnyPieces load(const Sampler& sampler, int64_t epoch, int64_t batch, bool may_draw,
                               c10::function_ref<std::shared_ptr<void>(const ShareRequest&)> read) const override {
    std::optional<KeepGenerators> kept;
    if (may_draw) kept.emplace(at::kCPU);
    int64_t number = rank_;
    AnyPieces pieces = DealtDivision::load(sampler, epoch, batch, may_draw, [&](const ShareRequest& request) {
      if (may_draw) seed_generator(at::kCPU, derive_seed(derive_seed(request.batch_seed, number), 0));
      number += ranks_;
      return read(request);
    });
    for (Piece& piece : pieces.detail_rounds) piece.group = group_;
    return pieces;
  }

  void transform(const AnyPieces& pieces, bool may_draw, const std::function<void(void*)>& change) const override {
    std::optional<KeepGenerators> kept;
    if (may_draw) kept.emplace(device_);
    for (size_t round = 0; round < pieces.detail_batches.size(); ++round) {
      if (may_draw) seed_generators_of(device_, derive_seed(pieces.detail_rounds[round].seed, 1));
      change(pieces.detail_batches[round].get());
    }
  }

  /// Each piece has its own random streams, and the wrapped models' buffers as they were before the first. Afterwards
  /// the buffers are as piece 0 left them, and the generators as they were.
  void for_each(const std::vector<Piece>& rounds, c10::function_ref<void(size_t)> compute) const override {
    if (InPiece::current() != nullptr) fail("exact mode cannot compute a batch's pieces within a piece of another");
    if (at::get_num_threads() != mode_.threads) {
      fail("exact mode has fixed the threads of each rank at ", mode_.threads, ", but there are now ",
           at::get_num_threads(), ". Set ExactMode's threads in place of calling set_num_threads");
    }
    const KeepGenerators kept(device_);
    PieceBuffers buffers(group_);
    for (size_t round = 0; round < rounds.size(); ++round) {
      seed_generators_of(device_, rounds[round].seed);
      const InPiece piece(rounds[round]);
      compute(round);
      buffers.rewind(/*keeps_changes=*/rounds[round].number == 0);
    }
    buffers.adopt_changes();
  }

  SupervisedOutput run(const std::vector<Piece>& rounds, c10::function_ref<SupervisedOutput(size_t, bool)> compute,
                       Action end_batch) const override {
    const auto within_batch = [&](size_t round, bool /*ends_batch*/) { return compute(round, false); };
    SupervisedOutput output = DealtDivision::run(rounds, within_batch, end_batch);
    end_batch();
    return output;
  }

  /// The terms need not be whole numbers, so they are added in the order of their pieces.
  [[nodiscard]] at::Tensor sum(const World& world, const at::Tensor& rows) const override {
    const at::Tensor all = at::stack(world.all_gather(rows.cpu()), /*dim=*/1).flatten(0, 1);
    const at::Tensor totals = at::zeros({rows.size(1)}, at::kDouble);
    for (const at::Tensor& piece : all.unbind()) totals.add_(piece);
    return totals.to(rows.device());
  }

  /// `for_each` gives the buffers to every rank, and nothing else may change.
  [[nodiscard]] bool needs_changes_sent() const override { return false; }

  void attach_to(EngineBase& trainer, const DataParallelBase& model) const override {
    trainer.hooks().fingerprint = [&model] { return model.fingerprint(); };
    trainer.on(Event::EpochCompleted, "supervised_trainer", [&model](const EngineBase& engine) {
      const std::string fingerprint = model.fingerprint();
      log::info("After epoch ", engine.state().epoch, ", the weights' fingerprint is ", fingerprint);
    });
  }

 private:
  /// A piece's first sample is its longest.
  [[nodiscard]] std::vector<Cut> cut(std::vector<int64_t>& indices) const override {
    std::vector<Cut> cuts;
    for (int64_t start = 0; start < std::ssize(indices); start += cuts.back().rows) {
      const int64_t most = most_rows_of(tokens_.empty() ? 0 : tokens_[indices[start]]);
      cuts.push_back({start, std::min({std::ssize(indices) - start, mode_.piece_size, most})});
    }
    return cuts;
  }

  ExactMode mode_;
  const void* group_;
  at::Device device_;
  bool packs_;
};

}  // namespace

std::shared_ptr<const Division> make_exact_division(const World& world, const DataLoaderOptions& options, bool packs) {
  return std::make_shared<const ExactDivision>(world, options, packs);
}

}  // namespace lockstep::detail
