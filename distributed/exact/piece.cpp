#include <lockstep/distributed/exact/piece.h>

#include <utility>

#include <ATen/Parallel.h>

#include <lockstep/core/error.h>
#include <lockstep/core/generators.h>
#include <lockstep/distributed/exact/piece_buffers.h>

namespace lockstep::detail {
namespace {

thread_local const Piece* present_piece = nullptr;
thread_local uint64_t entered_pieces = 0;

}  // namespace

InPiece::InPiece(const Piece& piece) : outer_(std::exchange(present_piece, &piece)) {
  ++entered_pieces;
}

InPiece::~InPiece() {
  present_piece = outer_;
}

const Piece* InPiece::current() {
  return present_piece;
}

uint64_t InPiece::count() {
  return entered_pieces;
}

void for_each_piece(std::span<const Piece> rounds, const std::function<void(size_t round)>& compute) {
  const Piece& first = rounds.front();
  if (InPiece::current() != nullptr) fail("exact mode cannot compute a batch's pieces within a piece of another");
  if (at::get_num_threads() != first.threads) {
    fail("exact mode has fixed the threads of each rank at ", first.threads, ", but there are now ",
         at::get_num_threads(), ". Set ExactMode's threads in place of calling set_num_threads");
  }
  const KeepGenerators kept(first.device);
  PieceBuffers buffers(first.group);
  for (size_t round = 0; round < rounds.size(); ++round) {
    seed_generators_of(first.device, rounds[round].seed);
    const InPiece piece(rounds[round]);
    compute(round);
    buffers.rewind(/*keeps_changes=*/rounds[round].number == 0);
  }
  buffers.adopt_changes();
}

}  // namespace lockstep::detail
