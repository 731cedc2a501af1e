#include <lockstep/distributed/sharding/parameter_shards.h>

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/sharding/stream_order.h>

namespace lockstep::detail {

class ParameterShards::Server final : public ShardServer {
 public:
  Server(ShardOwners owners, std::vector<at::Tensor> owns, std::vector<Partition> parts)
      : owners_(std::move(owners)), owns_(std::move(owns)), parts_(std::move(parts)) {}

  [[nodiscard]] at::Tensor room_for(size_t bucket) const {
    const c10::InferenceMode for_any_thread(false);
    return owns_.at(bucket).new_empty({parts_[bucket].total()});
  }

  void serve(Group& group, const Call& request, const at::Tensor& asked) override {
    const auto bucket = static_cast<size_t>(ShardRequest::of(request).bucket);
    use_device(owns_.at(bucket).device());
    const OnSideStream aside(owns_[bucket].device(), SideStream::Communication);
    const at::Tensor whole = asked.defined() ? asked : room_for(bucket);
    part_of(whole, parts_[bucket], owners_.rank()).copy_(owns_[bucket]);
    owners_.collectives(group, request).all_gather(whole, parts_[bucket]);
  }

  [[nodiscard]] at::Device device() const { return owns_.front().device(); }

 private:
  ShardOwners owners_;
  std::vector<at::Tensor> owns_;
  std::vector<Partition> parts_;
};

ParameterShards::ParameterShards(World world, const ShardOwners& owners, std::vector<at::Tensor> owns,
                                 const std::vector<Partition>& parts, Options options)
    : world_(std::move(world)),
      options_(options),
      server_(std::make_shared<Server>(owners, std::move(owns), parts)),
      server_number_(Dispatch::add_server(world_, server_)),
      buckets_(parts.size()) {}

ParameterShards::~ParameterShards() {
  if (ahead_) free(*ahead_);
}

void ParameterShards::add_member(size_t bucket, DeferredStorage& storage, int64_t offset) {
  const std::scoped_lock lock(mutex_);
  buckets_[bucket].members[&storage] = offset;
}

void ParameterShards::remove_member(size_t bucket, const DeferredStorage& storage) {
  const std::scoped_lock lock(mutex_);
  auto& members = buckets_[bucket].members;
  if (const auto found = members.find(&storage); found != members.end()) members.erase(found);
}

void ParameterShards::hold(size_t bucket) {
  const std::scoped_lock lock(mutex_);
  Gathered& it = buckets_[bucket];
  if (!it.used_on) take_into_use(bucket);
  if (const c10::Stream stream = current_stream(it.whole.device()); stream != it.used_on) {
    it.arrival.get().hold_current_stream();
    note_use(it.whole, stream);
    it.used_on = stream;
  }
  std::erase(in_use_, bucket);
  in_use_.push_back(bucket);
  ++it.holds;
}

void ParameterShards::release(size_t bucket) noexcept {
  const std::scoped_lock lock(mutex_);
  if (--buckets_[bucket].holds == 0 && (options_.buckets_kept == 0 || buckets_[bucket].is_spoilt)) free(bucket);
}

void ParameterShards::spoil(size_t bucket) {
  const std::scoped_lock lock(mutex_);
  buckets_[bucket].is_spoilt = true;
}

void ParameterShards::edit(const std::function<void()>& change) {
  {
    const std::scoped_lock lock(mutex_);
    for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
      if (buckets_[bucket].holds > 0)
        fail("sharded parameters cannot change while a GatheredParameters holds them. End its scope first");
      free(bucket);
    }
    if (history_.second) note_next(std::nullopt);
    history_ = {};
  }
  meet_communication_stream(server_->device());
  change();
  meet_communication_stream(server_->device());
}

void ParameterShards::start_gathering(size_t bucket, bool in_background) {
  const at::Tensor whole = server_->room_for(bucket);
  buckets_[bucket].arrival =
      Dispatch::request(world_, {Operation::Fetch, server_number_, static_cast<int64_t>(bucket)}, whole, in_background);
  buckets_[bucket].whole = whole;
}

void ParameterShards::take_into_use(size_t bucket) {
  if (ahead_ && ahead_ != bucket) free(*ahead_);
  for (const size_t earlier : std::vector(in_use_)) {
    if (in_use_.size() >= options_.buckets_kept && buckets_[earlier].holds == 0) free(earlier);
  }
  Gathered& it = buckets_[bucket];
  if (!it.whole.defined()) start_gathering(bucket, /*in_background=*/false);
  it.arrival.get().hold_current_stream();
  ahead_.reset();
  for (const auto& [storage, offset] : it.members) storage->point_into(it.whole, offset);
  it.used_on = current_stream(it.whole.device());
  note_use(it.whole, *it.used_on);

  note_next(bucket);
  const std::optional<size_t> next = successors_[history_];
  if (!options_.gathers_ahead || !next || buckets_[*next].whole.defined()) return;
  start_gathering(*next, /*in_background=*/true);
  ahead_ = next;
}

void ParameterShards::free(size_t bucket) noexcept {
  Gathered& it = buckets_[bucket];
  if (!it.whole.defined()) return;
  try {
    if (!it.used_on) it.arrival.get().hold_current_stream();
  } catch (...) {  // NOLINT(bugprone-empty-catch): it has failed the job, so the next collective throws it too
  }
  for (const auto& [storage, offset] : it.members) storage->drop_memory();
  it = {.members = std::move(it.members)};
  std::erase(in_use_, bucket);
  if (ahead_ == bucket) ahead_.reset();
}

void ParameterShards::note_next(std::optional<size_t> bucket) {
  successors_[history_] = bucket;
  history_ = {history_.second, bucket};
}

}  // namespace lockstep::detail
