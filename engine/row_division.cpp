// The Division of a loader with a micro_batch_size: as few rounds as that allows, of pieces as equal as can be.

#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/engine/data/loader_options.h>
#include <lockstep/engine/dealt_division.h>

namespace lockstep::detail {
namespace {

class RowDivision final : public DealtDivision {
 public:
  RowDivision(const World& world, const DataLoaderOptions& options) : DealtDivision(world, options) {}

  [[nodiscard]] std::vector<int64_t> piece_sizes(int64_t rows) const override {
    return {rows / piece_count(rows), (rows - 1) / piece_count(rows) + 1};
  }

 private:
  [[nodiscard]] int piece_count(int64_t rows) const {
    return static_cast<int>(((rows - 1) / ranks_ / most_rows_ + 1) * ranks_);
  }

  [[nodiscard]] std::vector<Cut> cut(std::vector<int64_t>& indices) const override {
    const auto pieces = Partition::even(std::ssize(indices), piece_count(std::ssize(indices)));
    std::vector<Cut> cuts(pieces.parts());
    for (int number = 0; number < pieces.parts(); ++number)
      cuts[number] = {pieces.start(number), pieces.length(number)};
    return cuts;
  }
};

}  // namespace

std::shared_ptr<const Division> make_division_by_rows(const World& world, const DataLoaderOptions& options) {
  return std::make_shared<const RowDivision>(world, options);
}

}  // namespace lockstep::detail
