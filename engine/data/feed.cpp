#include <lockstep/engine/data/feed.h>

#include <algorithm>

#include <lockstep/core/log.h>

namespace lockstep::detail {

void Feed::connect(std::unique_ptr<Source> source, const std::optional<World>& world) {
  constexpr int64_t kUnknown = -1;
  own_length_ = source->length().value_or(kUnknown);
  // Even a lone rank makes a checked call here, so that a run inside a rank-0 handler is refused at any rank count.
  const std::vector<int64_t> lengths =
      world ? world->labelled("the start of an engine's run").all_gather(own_length_) : std::vector{own_length_};
  const auto [shortest, longest] = std::ranges::minmax(lengths);
  world_ = world && world->size() > 1 ? std::optional(world->labelled("the engine's fetch")) : std::nullopt;
  source_ = std::move(source);
  is_open_ = false;

  length_.reset();
  if (shortest != kUnknown) length_ = policy == UnevenData::StopAtShortest ? shortest : longest;
  if (length_ == 0 && longest > 0) {
    fail("rank ", std::ranges::min_element(lengths) - lengths.begin(),
         " has no data, so a run that stops at the shortest "
         "would do nothing. Give it some, or call set_uneven_data(UnevenData::EmptyBatches)");
  }
  if (length_ == 0) fail("the data is empty");
  if (length_ && *length_ < longest) warn_of_dropped_batches();

  identity_ = source_->identity();
  if (identity_.empty())
    identity_ = concat(length_ ? concat(*length_, " batches") : "data of unknown length", " on each of ",
                       lengths.size(), " ranks");
}

void Feed::warn_of_dropped_batches() {
  if (std::exchange(warned_, true) || !world_ || world_->rank() != 0) return;
  log::warning(
      "the ranks hold different numbers of batches, so each pass stops at the shortest and leaves the rest unused");
}

bool Feed::check_same_data() {
  if (has_same_data()) return false;
  if (index_ > 0 && !pass_ended_) {
    fail("the run stopped at batch ", index_, " of ", position_identity_, ", but the data is now ", identity_,
         ", so samples would be skipped or repeated. Go on with the same data, batch size and seed");
  }
  if (pass_ended_) start_next_pass();
  return true;
}

void Feed::open() {
  position_identity_ = identity_;
  own_data_ended_ = false;
  const bool is_there = !std::exchange(is_loaded_, false) && source_->keeps_its_place();
  if (!pass_ended_) source_->open(pass_, is_there ? 0 : index_);
  is_open_ = true;
}

bool Feed::fetch_of_unknown_length(State& state) {
  own_data_ended_ = own_data_ended_ || !source_->fetch(state);
  const int own_count = own_data_ended_ ? 0 : 1;
  const int with_batch = world_ ? world_->all_reduce(own_count) : own_count;
  pass_ended_ = with_batch < (world_ && policy == UnevenData::StopAtShortest ? world_->size() : 1);
  if (!pass_ended_) {
    if (own_data_ended_) source_->fetch_nothing(state);
    ++index_;
    return true;
  }
  if (index_ == 0)
    fail(with_batch > 0 ? "some ranks' data is empty" : "the data is empty",
         pass_ > 0 ? " when it is started again" : "");
  if (with_batch > 0) warn_of_dropped_batches();
  return false;
}

void Feed::fail_on_short_data() const {
  fail("the data gave its size as ", own_length_, " batches, but ended after ", index_);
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
}

StateDict Feed::state_dict() const {
  StateDict state;
  state.set("pass", pass_);
  state.set("batch", index_);
  state.set("pass_ended", pass_ended_);
  state.set("identity", position_identity_);
  return state;
}

void Feed::load_state_dict(const StateDict& state) {
  pass_ = state.get<int64_t>("pass");
  index_ = state.get<int64_t>("batch");
  pass_ended_ = state.get<bool>("pass_ended");
  position_identity_ = state.get<std::string>("identity");
  is_loaded_ = true;
  is_open_ = false;
}

}  // namespace lockstep::detail
