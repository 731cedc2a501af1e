#pragma once

#include <cstdint>

namespace lockstep::detail {

/// A piece of a global batch in exact mode. Pieces are dealt to the ranks in turn, and each rank computes one in each
/// *round*. So the order of rounds and ranks is that of the pieces, on any number of ranks.
struct Piece {
  int64_t number = 0;
  uint64_t seed = 0;  ///< A function of the loader's seed, the epoch, the batch and `number`.

  /// Whether it only fills the last round, and has no samples.
  bool is_filler = false;

  const void* group = nullptr;  ///< Of the ranks that they are dealt to.
};

/// While it lives, what this thread computes belongs to `piece`, which must outlive it. That is how
/// `accumulate` and a metric's `update` learn of it, since a program calls them with no such argument.
class InPiece {
 public:
  explicit InPiece(const Piece& piece);
  InPiece(const InPiece&) = delete;
  InPiece& operator=(const InPiece&) = delete;
  ~InPiece();

  /// Null outside any.
  [[nodiscard]] static const Piece* current();

  /// How many this thread has entered so far.
  [[nodiscard]] static uint64_t count();

 private:
  const Piece* outer_;
};

}  // namespace lockstep::detail
