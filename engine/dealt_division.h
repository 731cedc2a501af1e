#pragma once

#include <memory>
#include <string>
#include <vector>

#include <lockstep/engine/division.h>

namespace lockstep::detail {

/// Cuts a batch into pieces, which are dealt to the ranks in turn. Each rank computes one in each round, and all have
/// the same number of rounds. The kinds differ in where they cut.
class DealtDivision : public Division {
 public:
  /// Rows that follow each other in a batch.
  struct Cut {
    int64_t start = 0;
    int64_t rows = 0;
  };

  /// With the options' `tokens`, a batch is put longest first before it is cut.
  DealtDivision(const World& world, const DataLoaderOptions& options);

  [[nodiscard]] bool has_several_pieces() const override { return true; }

  [[nodiscard]] AnyPieces load(const Sampler& sampler, int64_t epoch, int64_t batch, bool may_draw,
                               c10::function_ref<std::shared_ptr<void>(const ShareRequest&)> read) const override;
  [[nodiscard]] std::unique_ptr<Source> divide(std::unique_ptr<Source> data) const override;

  void for_each(const std::vector<Piece>& rounds, c10::function_ref<void(size_t)> compute) const override;
  SupervisedOutput run(const std::vector<Piece>& rounds, c10::function_ref<SupervisedOutput(size_t, bool)> compute,
                       Action end_batch) const override;

  [[nodiscard]] std::string refusal_to_change(const std::string& name, const at::Tensor& parameter) const override;

  void for_each_output(SupervisedOutput& output, c10::function_ref<void(SupervisedOutput&, int64_t)> take,
                       Action end_batch) const override;
  void check_metric(const std::string& /*name*/) const override {}

 protected:
  /// The pieces of the batch of these samples, by their numbers. It may reorder the samples. Every rank gets the same.
  [[nodiscard]] virtual std::vector<Cut> cut(std::vector<int64_t>& indices) const = 0;

  /// Numbers the pieces so that each rank is dealt its own.
  static std::vector<Cut> in_turn(const std::vector<std::vector<Cut>>& of_ranks);

  /// How many rows of this length a piece may have.
  [[nodiscard]] int64_t most_rows_of(int64_t length) const;

  std::vector<int64_t> tokens_;
  int64_t most_rows_;
  int64_t most_tokens_;
};

// Each takes a loader's options, which have been checked.

std::shared_ptr<const Division> make_exact_division(const World& world, const DataLoaderOptions& options, bool packs);
std::shared_ptr<const Division> make_packed_division(const World& world, const DataLoaderOptions& options);
std::shared_ptr<const Division> make_division_by_rows(const World& world, const DataLoaderOptions& options);
std::shared_ptr<const Division> make_division_by_tokens(const World& world, const DataLoaderOptions& options);

}  // namespace lockstep::detail
