#include <lockstep/handlers/control/output_store.h>

#include <lockstep/handlers/metrics/gather.h>

namespace lockstep {
namespace {

/// Reads the names that `state_dict` gives.
auto by_place(const TensorMap& named) {
  std::map<std::pair<int64_t, int64_t>, at::Tensor> pieces;
  for (const auto& [name, piece] : named) {
    const std::vector<std::string> words = detail::split(name, '.');
    const auto number = [&](size_t index) { return words.size() == 2 ? detail::parse_integer(words[index]) : -1; };
    if (number(0) < 0 || number(1) < 0) detail::fail(quote(name), " is not an iteration and a rank");
    pieces[{*number(0), *number(1)}] = piece;
  }
  return pieces;
}

template <class Pieces>
std::vector<at::Tensor> in_order(const Pieces& pieces) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(pieces.size());
  for (const auto& [place, piece] : pieces) tensors.push_back(piece);
  return tensors;
}

}  // namespace

void OutputStore::bind(EngineBase& engine, const std::string& name) {
  world_ = engine.world().value_or(world_).labelled("the output store " + quote(name));
  engine.on(Event::EpochStarted, name, [this] { pieces_.clear(); });
}

std::vector<at::Tensor> OutputStore::local() const {
  return in_order(pieces_);
}

std::vector<at::Tensor> OutputStore::gather() const {
  return in_order(by_place(state_dict().contents().tensors));
}

StateDict OutputStore::state_dict() const {
  TensorMap own;
  for (const auto& [place, piece] : pieces_) own[detail::concat(place.first, '.', place.second)] = piece;
  TensorMap all;
  for (TensorMap& of_rank : detail::gather_tensors(world_, own)) all.merge(of_rank);
  return StateDict({.tensors = std::move(all)});
}

void OutputStore::load_state_dict(const StateDict& state) {
  pieces_ = by_place(state.contents().tensors);
  std::erase_if(pieces_, [&](const auto& entry) { return entry.first.second % world_.size() != world_.rank(); });
  for (auto& [place, piece] : pieces_) piece = piece.to(world_.device());
}

}  // namespace lockstep
