#include <lockstep/data/shards/lane.h>

#include <utility>

#include <lockstep/core/error.h>
#include <lockstep/core/random.h>

namespace lockstep::detail {

std::vector<Lane> first_lanes(int64_t shards, int64_t reader, int64_t readers) {
  const int64_t undivided = shards / readers * readers;
  std::vector<Lane> rest;
  for (int64_t place = undivided; place < shards; ++place) rest.push_back({.first = place, .end = place + 1});
  std::vector<Lane> lanes = deal_lanes(rest, reader, readers);
  if (undivided > 0) lanes.insert(lanes.begin(), {.first = reader, .step = readers, .end = undivided});
  return lanes;
}

std::vector<Lane> deal_lanes(const std::vector<Lane>& lanes, int64_t reader, int64_t readers) {
  const int64_t each = std::ssize(lanes) / readers;
  const int64_t rest = std::ssize(lanes) % readers;
  std::vector<Lane> own(lanes.begin() + reader * each, lanes.begin() + (reader + 1) * each);
  if (rest == 0) return own;
  const int64_t which = reader % rest;
  Lane& shared = own.emplace_back(lanes[each * readers + which]);
  shared.next += reader / rest * shared.stride;
  shared.stride *= (readers - which + rest - 1) / rest;
  return own;
}

std::vector<int64_t> encode_lanes(const std::vector<Lane>& lanes) {
  std::vector<int64_t> numbers;
  for (const Lane& lane : lanes) {
    numbers.insert(numbers.end(),
                   {lane.first, lane.step, lane.end, lane.block, lane.next, lane.stride, std::ssize(lane.open)});
    for (const auto& [place, position] : lane.open)
      numbers.insert(numbers.end(), {place, position.sample, position.byte});
  }
  return numbers;
}

std::vector<Lane> decode_lanes(std::span<const int64_t> numbers) {
  const auto take = [&](int64_t least = 0) {
    if (numbers.empty() || numbers.front() < least) fail("the saved position in the shards is damaged");
    return std::exchange(numbers, numbers.subspan(1)).front();
  };
  std::vector<Lane> lanes;
  while (!numbers.empty()) {
    Lane lane{.first = take(), .step = take(1), .end = take(), .block = take(), .next = take(), .stride = take(1)};
    for (int64_t count = take(); count > 0; --count) lane.open.push_back({take(), {take(), take()}});
    lanes.push_back(std::move(lane));
  }
  return lanes;
}

LaneReader::LaneReader(std::shared_ptr<const TarShards> shards, std::vector<Lane> lanes, uint64_t pass_seed,
                       bool shuffles)
    : shards_(std::move(shards)), lanes_(std::move(lanes)), seed_(pass_seed), shuffles_(shuffles) {}

int64_t LaneReader::index_at(int64_t place) const {
  if (place >= std::ssize(shards_->files))
    fail("the saved position is in shard ", place, ", of ", shards_->files.size());
  return shuffles_ ? static_cast<int64_t>(permute(place, shards_->files.size(), derive_seed(seed_, 0))) : place;
}

void LaneReader::open(const Lane::OpenShard& shard) {
  open_.push_back(
      {shard.place, open_tar(shards_->files[index_at(shard.place)], shard.position, shards_->max_sample_bytes)});
}

void LaneReader::read_block() {
  const Lane& lane = lanes_.front();
  std::vector<Drawn>& block = block_.emplace();
  for (size_t turn = 0; std::ssize(block) < (shuffles_ ? shards_->shuffle_block : 1);) {
    while (std::ssize(open_) < (shuffles_ ? shards_->open_shards : 1) && next_place_ < lane.end)
      open({std::exchange(next_place_, next_place_ + lane.step)});
    if (open_.empty()) return;
    const auto shard = open_.begin() + static_cast<int64_t>(turn % open_.size());
    const uint64_t seed =
        derive_seed(derive_seed(derive_seed(seed_, 1), index_at(shard->place)), shard->reader->position().sample);
    if (std::optional<TarSample> sample = shard->reader->next()) {
      block.push_back({*std::move(sample), seed});
      ++turn;
    } else {
      open_.erase(shard);
    }
  }
}

std::optional<LaneReader::Drawn> LaneReader::next() {
  while (!lanes_.empty()) {
    Lane& lane = lanes_.front();
    if (!block_) {
      for (const Lane::OpenShard& shard : lane.open) open(shard);
      next_place_ = lane.first;
      read_block();
    }
    if (lane.next < std::ssize(*block_)) {
      const uint64_t key = derive_seed(derive_seed(derive_seed(seed_, 2), lane.first), lane.block);
      return std::move((*block_)[permute(std::exchange(lane.next, lane.next + lane.stride), block_->size(), key)]);
    }
    if (block_->empty()) {
      block_.reset();
      lanes_.erase(lanes_.begin());
      continue;
    }
    lane.next -= std::ssize(*block_);
    ++lane.block;
    lane.first = next_place_;
    lane.open.clear();
    for (const Shard& shard : open_) lane.open.push_back({shard.place, shard.reader->position()});
    read_block();
  }
  return std::nullopt;
}

}  // namespace lockstep::detail
