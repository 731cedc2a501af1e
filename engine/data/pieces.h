#pragma once

#include <concepts>
#include <cstdint>

#include <lockstep/engine/data/sample_count.h>
#include <lockstep/engine/division.h>

namespace lockstep {
namespace detail {

template <class Batch>
int64_t samples_in(const AnyPieces& pieces) {
  int64_t samples = 0;
  for (size_t round = 0; round < pieces.detail_batches.size(); ++round)
    samples += sample_count(pieces.detail_batch<Batch>(round));
  return samples;
}

}  // namespace detail

/// This rank's pieces of one global batch, from `DataLoader::in_pieces`. Its share is one piece, except in exact mode
/// and with a `micro_batch_size` or `tokens`.
template <class BatchType>
class Pieces : public detail::AnyPieces {
 public:
  /// Calls `function` with each piece, as often on every rank: one that has run out gets a batch with no samples. In
  /// exact mode each piece has its own random stream and sees no other's changes to buffers, and this is a collective.
  template <std::invocable<BatchType&> Function>
  void for_each(Function function) const {
    detail_division->for_each(detail_rounds, [&](size_t round) {
      auto& batch = detail_batch<BatchType>(round);
      const detail::InPacking packing(detail::is_packed(batch));
      function(batch);
    });
  }

  [[nodiscard]] int64_t sample_count() const { return detail::samples_in<BatchType>(*this); }
};

}  // namespace lockstep
