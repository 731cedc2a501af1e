#include <lockstep/distributed/exact/piece.h>

#include <utility>

namespace lockstep::detail {
namespace {

thread_local const Piece* present_piece = nullptr;
thread_local uint64_t entered_pieces = 0;
thread_local bool are_samples_packed = false;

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

InPacking::InPacking(bool is_packed) : outer_(std::exchange(are_samples_packed, is_packed)) {}

InPacking::~InPacking() {
  are_samples_packed = outer_;
}

bool InPacking::is_packed() {
  return are_samples_packed;
}

}  // namespace lockstep::detail
