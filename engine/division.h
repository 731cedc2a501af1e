#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <c10/util/FunctionRef.h>

#include <lockstep/distributed/exact/piece.h>
#include <lockstep/distributed/world.h>

namespace lockstep {

class DataParallelBase;
class EngineBase;
struct DataLoaderOptions;
struct SupervisedOutput;

namespace detail {

class Division;
class Source;
struct Sampler;
struct ShareRequest;

/// This rank's pieces of one global batch, whatever the batch type. It computes one in each round.
struct AnyPieces {
  std::vector<std::shared_ptr<void>> detail_batches;
  std::vector<Piece> detail_rounds = {};  ///< Which piece each of those is. A whole share needs none.
  std::shared_ptr<const Division> detail_division = {};

  /// The samples of all ranks' pieces, piece after piece. Whole shares are in the batch's order, and leave it empty.
  std::vector<int64_t> detail_order = {};

  template <class Batch>
  [[nodiscard]] Batch& detail_batch(size_t round) const {
    return *static_cast<Batch*>(detail_batches.at(round).get());
  }
};

/// How a global batch is cut into pieces, and how those are loaded, computed and joined. In this class a rank's share
/// is one piece. The others are DealtDivisions, and no other code of the engine or its handlers asks which it has.
class Division {
 public:
  using Action = c10::function_ref<void()>;

  /// The one that a loader's `micro_batch_size` and `tokens` ask for, or null if it has neither. `packs` says whether
  /// its collate function does.
  static std::shared_ptr<const Division> asked_for(const World& world, const DataLoaderOptions& options,
                                                   int64_t samples, bool packs);

  /// The one that the data has `asked` for, or else the one that `world` has chosen.
  static std::shared_ptr<const Division> of(const World& world, std::shared_ptr<const Division> asked = nullptr);

  /// Into whole shares, in any mode, as for a plain loop or an engine with a step of the program's own.
  explicit Division(const std::optional<World>& world);
  virtual ~Division() = default;

  [[nodiscard]] int rank() const { return rank_; }

  /// Whether a batch can have several pieces, on all ranks together.
  [[nodiscard]] virtual bool has_several_pieces() const { return ranks_ > 1; }

  // Loading. `may_draw` says whether the callback may draw from the global generator.

  /// The rows that the pieces of a batch of `rows` have.
  [[nodiscard]] virtual std::vector<int64_t> piece_sizes(int64_t rows) const {
    return {rows / ranks_, (rows + ranks_ - 1) / ranks_};
  }
  [[nodiscard]] virtual AnyPieces load(const Sampler& sampler, int64_t epoch, int64_t batch, bool may_draw,
                                       c10::function_ref<std::shared_ptr<void>(const ShareRequest&)> read) const;
  virtual void transform(const AnyPieces& pieces, bool /*may_draw*/, const std::function<void(void*)>& change) const {
    for (const std::shared_ptr<void>& batch : pieces.detail_batches) change(batch.get());
  }

  /// An engine's data, so that it gives these pieces.
  [[nodiscard]] virtual std::unique_ptr<Source> divide(std::unique_ptr<Source> data) const;

  // Computing. All three are collectives.

  virtual void for_each(const std::vector<Piece>& /*rounds*/, c10::function_ref<void(size_t round)> compute) const {
    compute(0);
  }

  /// As `for_each`, and joins the outputs. Either `compute` is told that it ends the batch, or `end_batch` is called.
  virtual SupervisedOutput run(const std::vector<Piece>& rounds,
                               c10::function_ref<SupervisedOutput(size_t round, bool ends_batch)> compute,
                               Action end_batch) const;

  /// The sum over all pieces, of which this rank gives a row for each of its own.
  [[nodiscard]] virtual at::Tensor sum(const World& world, const at::Tensor& rows) const;

  // What a forward pass may change.

  /// Whether a rank without rows would miss the changes of the other ranks.
  [[nodiscard]] virtual bool needs_changes_sent() const { return ranks_ > 1; }

  /// Why it must leave this parameter alone, or an empty text.
  [[nodiscard]] virtual std::string refusal_to_change(const std::string& /*name*/,
                                                      const at::Tensor& /*parameter*/) const {
    return "";
  }

  // Handlers.

  /// Calls `take` with the output and the number of each piece that `run` has joined, and then `end_batch` if `run`
  /// did.
  virtual void for_each_output(SupervisedOutput& output, c10::function_ref<void(SupervisedOutput&, int64_t)> take,
                               Action /*end_batch*/) const {
    take(output, rank_);
  }

  /// Throws if a metric of these pieces would break what the job promises.
  virtual void check_metric(const std::string& name) const;

  /// `model` must live as long as `trainer`.
  virtual void attach_to(EngineBase& /*trainer*/, const DataParallelBase& /*model*/) const {}

 protected:
  int rank_;
  int ranks_;

 private:
  bool is_in_exact_job_;
};

}  // namespace detail
}  // namespace lockstep
