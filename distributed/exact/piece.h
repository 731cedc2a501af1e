#pragma once

#include <cstdint>

namespace lockstep::detail {

/// A piece of a global batch. Pieces are dealt to the ranks in turn, and each rank computes one in each *round*. So the
/// order of rounds and ranks is that of the pieces, which in exact mode are the same on any number of ranks.
struct Piece {
  int64_t number = 0;
  uint64_t seed = 0;  ///< A function of the loader's seed, the epoch, the batch and `number`.

  /// Whether it only fills a round, and has no samples.
  bool is_filler = false;

  const void* group = nullptr;  ///< Of the ranks that they are dealt to. Only exact mode sets it.

  [[nodiscard]] bool is_exact() const { return group != nullptr; }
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

/// While it lives, it tells this thread's metrics, which get no batch, whether their samples share one row.
class InPacking {
 public:
  explicit InPacking(bool is_packed);
  InPacking(const InPacking&) = delete;
  InPacking& operator=(const InPacking&) = delete;
  ~InPacking();

  [[nodiscard]] static bool is_packed();

 private:
  bool outer_;
};

}  // namespace lockstep::detail
