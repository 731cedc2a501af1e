// Exact mode's Division: pieces of a fixed size, whose results do not depend on which rank computes them.

#include <algorithm>

#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <lockstep/core/generators.h>
#include <lockstep/core/log.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/exact/piece_buffers.h>
#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/supervised.h>

namespace lockstep::detail {
namespace {

/// Undefined unless the rows all have one shape.
at::Tensor joined_rows(const std::vector<SupervisedOutput>& pieces, at::Tensor SupervisedOutput::* member) {
  std::vector<at::Tensor> parts;
  for (const SupervisedOutput& piece : pieces) {
    if ((piece.*member).defined()) parts.push_back(piece.*member);
  }
  if (parts.size() < 2) return parts.empty() ? at::Tensor() : parts.front();
  const bool are_alike = std::ranges::all_of(parts, [&](const at::Tensor& part) {
    return part.dim() > 0 && part.sizes().slice(1) == parts.front().sizes().slice(1);
  });
  return are_alike ? at::cat(parts) : at::Tensor();
}

class PieceSource final : public Source {
 public:
  using Convert = std::shared_ptr<void> (*)(void* batch);

  PieceSource(const LoaderBase& loader, Convert convert)
      : loader_(loader.detail_in_pieces([] { return std::make_shared<AnyPieces>(); })), convert_(convert) {}

  [[nodiscard]] std::optional<int64_t> length() const override { return loader_.size(); }
  [[nodiscard]] std::string identity() const override { return loader_.identity(); }
  [[nodiscard]] Identity parts() const override { return loader_.detail_parts(); }
  [[nodiscard]] std::vector<int64_t> share_sizes() const override { return loader_.detail_share_sizes(); }

  void open(int64_t pass, int64_t skip) override {
    batches_.reset();
    batches_ = loader_.detail_start(pass, skip);
  }

  bool fetch(State& state) override {
    const auto pieces = std::static_pointer_cast<AnyPieces>(batches_->next());
    if (!pieces) return false;
    for (std::shared_ptr<void>& batch : pieces->detail_batches) batch = convert_(batch.get());
    state.detail_pieces = *pieces;
    return true;
  }

  void fetch_nothing(State& /*state*/) override { fail("in exact mode, all ranks' DataLoaders need the same length"); }

 private:
  LoaderBase loader_;
  Convert convert_;
  std::shared_ptr<Delivery> batches_;
};

class ExactDivision final : public Division {
 public:
  ExactDivision(const World& world, const ExactMode& mode)
      : Division(world), mode_(mode), group_(&Dispatch::group(world)), device_(world.device()) {}

  [[nodiscard]] bool has_several_pieces() const override { return true; }

  [[nodiscard]] std::vector<int64_t> piece_sizes(int64_t rows) const override {
    return {std::min(rows, mode_.piece_size), rows % mode_.piece_size};
  }

  [[nodiscard]] AnyPieces load(const Sampler& sampler, int64_t epoch, int64_t batch, bool may_draw,
                               c10::function_ref<std::shared_ptr<void>(const ShareRequest&)> read) const override {
    const int64_t rows = sampler.rows_of(epoch, batch);
    const int64_t count = (rows - 1) / mode_.piece_size + 1;
    std::optional<KeepGenerators> kept;
    if (may_draw) kept.emplace(at::kCPU);
    AnyPieces pieces;
    for (int64_t number = rank_; number - rank_ < count; number += ranks_) {
      const bool is_filler = number >= count;
      const ShareRequest request =
          sampler.request_rows(epoch, batch, is_filler ? rows : number * mode_.piece_size, mode_.piece_size);
      const uint64_t seed = derive_seed(request.batch_seed, number);
      if (may_draw) seed_generator(at::kCPU, derive_seed(seed, 0));
      pieces.detail_rounds.push_back({number, seed, is_filler, group_});
      pieces.detail_batches.push_back(read(request));
    }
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

  [[nodiscard]] std::unique_ptr<Source> divide(std::unique_ptr<Source> data) const override {
    if (std::unique_ptr<Source> pieces = data->in_pieces()) return pieces;
    fail(
        "exact mode needs a DataLoader. A stream, a ShardLoader, a generator or a range has no global batches to cut "
        "into pieces");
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
    SupervisedOutput output;
    for_each(rounds, [&](size_t round) {
      SupervisedOutput piece = compute(round, false);
      piece.detail_piece = rounds[round];
      if (!rounds[round].is_filler) output.pieces.push_back(std::move(piece));
    });
    output.predictions = joined_rows(output.pieces, &SupervisedOutput::predictions);
    output.targets = joined_rows(output.pieces, &SupervisedOutput::targets);
    output.own_loss = joined_loss(output.pieces);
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

  [[nodiscard]] std::string refusal_to_change(const std::string& name, const at::Tensor& parameter) const override {
    if (parameter.requires_grad()) return "";
    return concat("the forward pass changes the frozen parameter ", quote(name),
                  ", which in exact mode it would do once for each of a rank's pieces. Make it a buffer, or change it ",
                  "after the optimizer's step");
  }

  /// Metrics are updated within the piece, as a loop of the program's own updates them within `for_each`.
  void for_each_output(SupervisedOutput& output, c10::function_ref<void(SupervisedOutput&, int64_t)> take,
                       Action end_batch) const override {
    for (SupervisedOutput& piece : output.pieces) {
      const InPiece within(piece.detail_piece);
      take(piece, piece.detail_piece.number);
    }
    end_batch();
  }

  void check_metric(const std::string& /*name*/) const override {}

  void attach_to(EngineBase& trainer, const DataParallelBase& model) const override {
    trainer.hooks().fingerprint = [&model] { return model.fingerprint(); };
    trainer.on(Event::EpochCompleted, "supervised_trainer", [&model](const EngineBase& engine) {
      const std::string fingerprint = model.fingerprint();
      log::info("After epoch ", engine.state().epoch, ", the weights' fingerprint is ", fingerprint);
    });
  }

 private:
  ExactMode mode_;
  const void* group_;
  at::Device device_;
};

}  // namespace

std::unique_ptr<Source> make_piece_source(const LoaderBase& loader, std::shared_ptr<void> (*convert)(void* batch)) {
  return std::make_unique<PieceSource>(loader, convert);
}

std::shared_ptr<const Division> Division::of(const World& world) {
  if (world.exact()) return std::make_shared<const ExactDivision>(world, *world.exact());
  return std::make_shared<const Division>(world);
}

}  // namespace lockstep::detail
