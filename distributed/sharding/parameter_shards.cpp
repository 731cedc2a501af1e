#include <lockstep/distributed/sharding/parameter_shards.h>

namespace lockstep::detail {

ParameterShards::ParameterShards(World world, std::shared_ptr<ParameterServer> server, Options options)
    : world_(std::move(world)),
      options_(options),
      server_(std::move(server)),
      server_number_(add_server(world_, server_)),
      parcels_(server_->parcel_count()) {}

ParameterShards::~ParameterShards() {
  if (ahead_) free(*ahead_);
}

void ParameterShards::add_member(size_t parcel, DeferredStorage& storage, int64_t offset) {
  const std::scoped_lock lock(mutex_);
  parcels_[parcel].members[&storage] = offset;
}

void ParameterShards::remove_member(size_t parcel, const DeferredStorage& storage) {
  const std::scoped_lock lock(mutex_);
  auto& members = parcels_[parcel].members;
  if (const auto found = members.find(&storage); found != members.end()) members.erase(found);
}

at::Tensor ParameterShards::hold(size_t parcel) {
  const std::scoped_lock lock(mutex_);
  Gathered& it = parcels_[parcel];
  const bool takes_turns = parcel != ParameterServer::kVectors;
  if (!it.used_on) {
    if (takes_turns) make_room_for(parcel);
    take_into_use(parcel);
    if (takes_turns) gather_what_follows(parcel);
  }
  if (const c10::Stream stream = current_stream(it.whole.device()); stream != it.used_on) {
    it.arrival.get().hold_current_stream();
    note_use(it.whole, stream);
    it.used_on = stream;
  }
  std::erase(in_use_, parcel);
  if (takes_turns) in_use_.push_back(parcel);
  ++it.holds;
  return it.whole;
}

void ParameterShards::release(size_t parcel) noexcept {
  const std::scoped_lock lock(mutex_);
  if (--parcels_[parcel].holds == 0 && (options_.is_building || parcels_[parcel].is_spoilt)) free(parcel);
}

bool ParameterShards::is_in_use(size_t parcel) {
  const std::scoped_lock lock(mutex_);
  return parcels_[parcel].used_on.has_value();
}

void ParameterShards::spoil(size_t parcel) {
  const std::scoped_lock lock(mutex_);
  if (parcels_[parcel].holds == 0) return free(parcel);
  parcels_[parcel].is_spoilt = true;
}

void ParameterShards::edit(const std::function<void()>& change) {
  {
    const std::scoped_lock lock(mutex_);
    for (size_t parcel = 0; parcel < parcels_.size(); ++parcel) {
      if (parcels_[parcel].holds > 0)
        fail("sharded parameters cannot change while a GatheredParameters holds them. End its scope first");
      free(parcel);
    }
    if (history_.second) note_next(std::nullopt);
    history_ = {};
  }
  meet_communication_stream(server_->device());
  change();
  meet_communication_stream(server_->device());
}

void ParameterShards::start_gathering(size_t parcel, bool in_background) {
  const at::Tensor whole = server_->room_for(parcel);
  const ShardRequest request{Operation::Fetch, server_number_, static_cast<int64_t>(parcel)};
  parcels_[parcel].arrival = Dispatch::request(world_, request.call(), whole, in_background);
  parcels_[parcel].whole = whole;
}

void ParameterShards::make_room_for(size_t parcel) {
  constexpr size_t kParcelsKept = 3;  // Those that are held stay too, and one more may be on its way.
  if (ahead_ && ahead_ != parcel) free(*ahead_);
  for (const size_t earlier : std::vector(in_use_)) {
    if (in_use_.size() >= kParcelsKept && parcels_[earlier].holds == 0) free(earlier);
  }
}

void ParameterShards::take_into_use(size_t parcel) {
  Gathered& it = parcels_[parcel];
  if (!it.whole.defined()) start_gathering(parcel, /*in_background=*/false);
  it.arrival.get().hold_current_stream();
  for (const auto& [storage, offset] : it.members) storage->point_into(it.whole, offset);
  it.used_on = current_stream(it.whole.device());
  note_use(it.whole, *it.used_on);
}

void ParameterShards::gather_what_follows(size_t parcel) {
  ahead_.reset();
  note_next(parcel);
  const std::optional<size_t> next = successors_[history_];
  if (!options_.gathers_ahead || !next || parcels_[*next].whole.defined()) return;
  start_gathering(*next, /*in_background=*/true);
  ahead_ = next;
}

void ParameterShards::free(size_t parcel) noexcept {
  Gathered& it = parcels_[parcel];
  if (!it.whole.defined()) return;
  try {
    if (!it.used_on) it.arrival.get().hold_current_stream();
  } catch (...) {  // NOLINT(bugprone-empty-catch): it has failed the job, so the next collective throws it too
  }
  for (const auto& [storage, offset] : it.members) storage->drop_memory();
  it = {.members = std::move(it.members)};
  std::erase(in_use_, parcel);
  if (ahead_ == parcel) ahead_.reset();
}

void ParameterShards::note_next(std::optional<size_t> parcel) {
  successors_[history_] = parcel;
  history_ = {history_.second, parcel};
}

}  // namespace lockstep::detail
