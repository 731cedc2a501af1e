#include <lockstep/engine/data/feed.h>

#include <algorithm>

namespace lockstep::detail {

constexpr const char* kChooseUnevenData =
    ". Call the engine's set_uneven_data: with UnevenData::EmptyBatches to use them all, or with "
    "UnevenData::StopAtShortest to leave the rest out";

void Feed::connect(std::unique_ptr<Source> source, const std::optional<World>& world, const std::optional<World>& peers,
                   bool is_same_object) {
  constexpr int64_t kUnknown = -1;
  source_.reset();
  own_length_ = source->length().value_or(kUnknown);
  // Even a lone rank makes a checked call here, so that a run inside a rank-0 handler is refused at any rank count.
  const std::vector<int64_t> lengths =
      world ? world->labelled("the start of an engine's run").all_gather(own_length_) : std::vector{own_length_};
  const auto [shortest, longest] = std::ranges::minmax(lengths);
  world_ = peers ? std::optional(peers->labelled("the engine's fetch")) : std::nullopt;
  // Each rank's address could differ by chance, and the gathering is a collective.
  if (last_position_ && !is_loaded_ && index_ > 0 && !pass_ended_) {
    std::vector<StateDict> positions = gather_positions();
    // A replay buffer may have been filled since. Data with an identity is fixed, so its position is all that it has.
    if (!is_same_object || !source->identity().empty()) positions_to_restore_ = std::move(positions);
  }
  source_ = std::move(source);
  is_open_ = false;

  length_.reset();
  if (shortest != kUnknown) length_ = policy == UnevenData::EmptyBatches ? longest : shortest;
  if (length_ == 0 && longest > 0) {
    fail("rank ", std::ranges::min_element(lengths) - lengths.begin(),
         " has no data, so a run that stops at the shortest "
         "would do nothing. Give it some, or call set_uneven_data(UnevenData::EmptyBatches)");
  }
  if (length_ == 0) fail("the data is empty");
  if (length_ && *length_ < longest && !policy) {
    fail("rank ", std::ranges::min_element(lengths) - lengths.begin(), " has ", shortest, " batches and rank ",
         std::ranges::max_element(lengths) - lengths.begin(), " has ", longest, kChooseUnevenData);
  }

  identity_ = source_->identity();
  if (identity_.empty() && source_->suits_any_rank_count()) identity_ = "a stream";
  if (identity_.empty())
    identity_ = concat(length_ ? concat(*length_, " batches") : "data of unknown length", " on each of ",
                       lengths.size(), " ranks");
  if (keeps_parts_) keep_parts();
}

void Feed::keep_parts() {
  keeps_parts_ = true;
  parts_ = source_->parts();
  if (const std::string order = source_->identity(); !order.empty()) parts_.set("the order of the data", order);
}

void Feed::disconnect() {
  if (source_) last_position_ = source_->position();
  source_.reset();
}

void Feed::abandon() {
  last_position_.reset();
  source_.reset();
}

std::vector<StateDict> Feed::gather_positions() const {
  if (!positions_to_restore_.empty()) return positions_to_restore_;
  const std::optional<StateDict> own = source_ ? source_->position() : last_position_;
  if (!own) return {};
  if (!world_) return {*own};
  std::vector<StateDict> all;
  for (const std::string& bytes : world_->all_gather(EncodedSafetensors(own->contents()).bytes()))
    all.emplace_back(decode_safetensors(bytes));
  return all;
}

bool Feed::check_same_data() {
  if (has_same_data()) return false;
  if (index_ > 0 && !pass_ended_) {
    fail("the run stopped at batch ", index_, " of ", position_identity_, ", but the data is now ", identity_,
         ", so samples would be skipped or repeated. Go on with the same data, batch size and seed");
  }
  if (pass_ended_) start_next_pass();
  // Positions belong to the data that they were saved in. Without an identity of its own, only the ranks have changed.
  if (!source_->identity().empty()) positions_to_restore_.clear();
  return true;
}

void Feed::open() {
  position_identity_ = identity_;
  own_data_ended_ = false;
  const std::vector<StateDict> positions = std::exchange(positions_to_restore_, {});
  const bool restores = !positions.empty() && source_->is_stream();
  if (restores) source_->restore(positions, world_ ? world_->rank() : 0, world_ ? world_->size() : 1);
  const bool was_loaded = std::exchange(is_loaded_, false);
  if (was_loaded && source_->is_stream() && !restores && index_ > 0 && !pass_ended_)
    fail("the run stopped within a pass over data that was no stream, so this stream cannot go on from there");
  const bool is_there = source_->keeps_its_place() && (!was_loaded || restores || source_->is_tracked);
  if (!pass_ended_ && !(is_there && index_ > 0)) source_->open(pass_, index_);
  is_open_ = true;
}

bool Feed::fetch_of_unknown_length(State& state) {
  own_data_ended_ = own_data_ended_ || !source_->fetch(state);
  const bool stops_early = policy != UnevenData::EmptyBatches && !source_->must_be_drained();
  const int own_count = own_data_ended_ ? 0 : 1;
  const int with_batch = world_ ? world_->all_reduce(own_count) : own_count;
  pass_ended_ = with_batch < (world_ && stops_early ? world_->size() : 1);
  if (!pass_ended_) {
    if (own_data_ended_) source_->fetch_nothing(state);
    ++index_;
    return true;
  }
  if (index_ == 0)
    fail(with_batch > 0 ? "some ranks' data is empty" : "the data is empty",
         pass_ > 0 ? " when it is started again" : "");
  if (with_batch > 0 && !policy) {
    fail("the data has ended after ", index_, " batches on ", world_->size() - with_batch, " of ", world_->size(),
         " ranks, and the others have more", kChooseUnevenData);
  }
  return false;
}

void Feed::start_next_pass() {
  ++pass_;
  index_ = 0;
  pass_ended_ = false;
  is_open_ = false;
}

void Feed::restart(bool from_first_pass) {
  start_next_pass();
  if (from_first_pass) pass_ = 0;
  position_identity_.clear();
  positions_to_restore_.clear();
}

StateDict Feed::state_dict() const {
  StateDict state;
  state.set("pass", pass_);
  state.set("batch", index_);
  state.set("pass_ended", pass_ended_);
  state.set("identity", position_identity_);
  const std::vector<StateDict> positions = gather_positions();
  if (!positions.empty()) state.set("ranks", positions.size());
  for (size_t rank = 0; rank < positions.size(); ++rank) state.set(concat("rank.", rank), positions[rank]);
  return state;
}

void Feed::load_state_dict(const StateDict& state) {
  pass_ = state.get<int64_t>("pass");
  index_ = state.get<int64_t>("batch");
  pass_ended_ = state.get<bool>("pass_ended");
  position_identity_ = state.get<std::string>("identity");
  positions_to_restore_.clear();
  for (int64_t rank = 0; state.contains("ranks") && rank < state.get<int64_t>("ranks"); ++rank)
    positions_to_restore_.push_back(state.get<StateDict>(concat("rank.", rank)));
  is_loaded_ = true;
  is_open_ = false;
}

}  // namespace lockstep::detail
