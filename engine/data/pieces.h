#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <lockstep/distributed/exact/piece.h>
#include <lockstep/engine/data/sample_count.h>

namespace lockstep {
namespace detail {

/// The part of Pieces that does not depend on the batch type.
struct AnyPieces {
  std::vector<std::shared_ptr<void>> detail_batches;

  /// One for each of those, or none outside exact mode.
  std::vector<Piece> detail_rounds;
};

}  // namespace detail

/// This rank's pieces of one global batch, from `DataLoader::in_pieces`. Outside exact mode, its share is one piece.
template <class BatchType>
class Pieces : public detail::AnyPieces {
 public:
  /// Calls `function` with each piece, as often on every rank: one that has run out gets a batch with no samples. In
  /// exact mode each piece has its own random stream and sees no other's changes to buffers, and this is a collective.
  template <std::invocable<BatchType&> Function>
  void for_each(Function function) const {
    if (detail_rounds.empty()) return static_cast<void>(function(at(0)));
    detail::for_each_piece(detail_rounds, [&](size_t round) { function(at(round)); });
  }

  [[nodiscard]] int64_t sample_count() const {
    int64_t samples = 0;
    for (size_t round = 0; round < detail_batches.size(); ++round) samples += lockstep::sample_count(at(round));
    return samples;
  }

 private:
  [[nodiscard]] BatchType& at(size_t round) const { return *static_cast<BatchType*>(detail_batches.at(round).get()); }
};

}  // namespace lockstep
