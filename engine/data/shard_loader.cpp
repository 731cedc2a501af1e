#include <lockstep/engine/data/shard_loader.h>

#include <algorithm>
#include <map>
#include <mutex>

#include <ATen/ops/tensor.h>

#include <lockstep/core/file.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/data/shards/lane.h>
#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/collectives/agreement.h>
#include <lockstep/engine/data/data_identity.h>

namespace lockstep::detail {
namespace {

/// Cuts one reader's samples into numbered batches, for workers that may ask in any order.
class BatchCutter {
 public:
  struct Cut {
    std::vector<LaneReader::Drawn> samples;
    std::vector<Lane> after;
  };

  /// What is known of a batch once it has been decoded.
  struct Outcome {
    std::vector<Lane> after;
    int64_t skipped = 0;
  };

  BatchCutter(LaneReader reader, int64_t rows) : reader_(std::move(reader)), rows_(rows) {}

  /// Once for each number. It has no samples at the end.
  Cut take(int64_t number) {
    const std::scoped_lock lock(reading_);
    for (; cut_count_ <= number && !failure_; ++cut_count_) {
      try {
        cuts_[cut_count_] = read_cut();
      } catch (...) {
        failure_ = std::current_exception();
      }
    }
    if (!cuts_.contains(number)) std::rethrow_exception(failure_);
    return std::move(cuts_.extract(number).mapped());
  }

  // These have a lock of their own, so that the training thread never waits for a disk.

  void note(int64_t number, Outcome outcome) {
    const std::scoped_lock lock(noting_);
    outcomes_[number] = std::move(outcome);
  }

  Outcome outcome_of(int64_t number) {
    const std::scoped_lock lock(noting_);
    return std::move(outcomes_.extract(number).mapped());
  }

 private:
  Cut read_cut() {
    Cut cut;
    while (std::ssize(cut.samples) < rows_) {
      std::optional<LaneReader::Drawn> drawn = reader_.next();
      if (!drawn) break;
      cut.samples.push_back(*std::move(drawn));
    }
    cut.after = reader_.lanes();
    return cut;
  }

  std::mutex reading_;
  LaneReader reader_;
  int64_t rows_;
  int64_t cut_count_ = 0;
  std::map<int64_t, Cut> cuts_;
  std::exception_ptr failure_;

  std::mutex noting_;
  std::map<int64_t, Outcome> outcomes_;
};

bool decode_unless_skipped(const LaneReader::Drawn& drawn,
                           const std::function<void(const TarSample&, SampleRandom&)>& keep) try {
  SampleRandom random(drawn.seed);
  keep(drawn.sample, random);
  return true;
} catch (const SkipSample&) {
  return false;
} catch (...) {
  fail("the sample ", quote(drawn.sample.key), " of ", quote(drawn.sample.shard.string()),
       " could not be loaded: ", message_of());
}

std::string describe_shards(const TarShards& shards, const DataLoaderOptions& options, uint64_t seed) {
  uint64_t hash = 0;
  for (const std::filesystem::path& file : shards.files) {
    for (const char letter : file.filename().string()) hash = derive_seed(hash, static_cast<unsigned char>(letter));
  }
  return concat(
      shards.files.size(), " shards with names of checksum ", std::hex, hash >> 32U, std::dec, " in batches of ",
      options.global_batch_size,
      options.shuffle ? concat(", shuffled in blocks of ", shards.shuffle_block, " from ", shards.open_shards) : "",
      ", seed ", seed);
}

std::vector<Lane> lanes_in(const StateDict& state) {
  const auto numbers = state.get<at::Tensor>("lanes").contiguous();
  if (numbers.scalar_type() != at::kLong) fail("the saved position in the shards is ", describe(numbers));
  return decode_lanes({numbers.const_data_ptr<int64_t>(), static_cast<size_t>(numbers.numel())});
}

}  // namespace

struct ShardLoaderBase::Reading {
  std::shared_ptr<const TarShards> shards;
  Assemble assemble;
  Delivery::Route route;
  Prefetcher::Limits limits;
  bool shuffles;
  uint64_t seed;
  std::string identity;
  int rank;

  /// This rank's share of a batch, and the number of ranks that have one.
  int64_t rows;
  int64_t readers;

  DataIdentity data_identity;

  // After the batches that have been handed out.
  std::optional<int64_t> pass;
  std::vector<Lane> lanes;
  int64_t skipped = 0;

  // From the first batch after a move.
  std::shared_ptr<BatchCutter> cutter;
  std::unique_ptr<Delivery> delivery;
  int64_t delivered = 0;

  void move_to(int64_t new_pass, std::vector<Lane> new_lanes) {
    delivery.reset();
    cutter.reset();
    pass = new_pass;
    lanes = std::move(new_lanes);
  }

  void start_delivery() {
    if (!pass) fail("a ShardLoader needs start_pass before its first batch");
    cutter = std::make_shared<BatchCutter>(LaneReader(shards, lanes, derive_seed(seed, *pass), shuffles), rows);
    delivered = 0;
    auto make = [source = cutter, build = assemble](int64_t number) -> std::shared_ptr<void> {
      BatchCutter::Cut cut = source->take(number);
      if (cut.samples.empty()) return nullptr;
      int64_t left_out = 0;
      std::shared_ptr<void> batch = build([&](const Keep& keep) {
        for (const LaneReader::Drawn& drawn : cut.samples) left_out += decode_unless_skipped(drawn, keep) ? 0 : 1;
      });
      source->note(number, {std::move(cut.after), left_out});
      return batch;
    };
    delivery = std::make_unique<Delivery>(std::move(make), 0, INT64_MAX, limits, route);
  }
};

ShardLoaderBase::ShardLoaderBase(const World& world, TarShards shards, const DataLoaderOptions& options,
                                 Assemble assemble, Delivery::Route route) {
  const Prefetcher::Limits limits = checked_limits(world, options);
  if (options.drop_last || !options.weights.empty() || options.samples_per_epoch || !options.lengths.empty() ||
      options.max_tokens)
    fail(
        "drop_last, weights and lengths do not go with a ShardLoader, which does not know its samples before it reads "
        "them");
  if (options.micro_batch_size || options.micro_batch_tokens || !options.tokens.empty()) {
    fail(
        "micro_batch_size and tokens do not go with a ShardLoader, which has no global batches to cut into pieces. To "
        "save memory, use smaller batches and the trainer's accumulation_steps");
  }
  if (shards.files.empty()) fail("ShardLoader has no shards");
  if (shards.shuffle_block < 1 || shards.open_shards < 1)
    fail("TarShards' shuffle_block and open_shards must be 1 or more");
  for (const std::filesystem::path& file : {shards.files.front(), shards.files.back()}) const InputFile exists(file);

  const uint64_t seed = options.seed.value_or(world.seed());
  std::string identity = describe_shards(shards, options, seed);
  if (const auto other = find_dissent(world.labelled("ShardLoader's check of the shards"), identity)) {
    fail("rank ", other->rank, "'s ShardLoader has ", other->text, ", but rank 0's has ", other->text_of_rank_zero,
         ". Every rank needs all the shards, in the same order, and the same options");
  }
  // NOLINTNEXTLINE(modernize-make-unique): it is an aggregate that cannot be moved
  reading_.reset(new Reading{std::make_shared<const TarShards>(std::move(shards)), std::move(assemble),
                             std::move(route), limits, options.shuffle, seed, std::move(identity), world.rank(),
                             Partition::even(options.global_batch_size, world.size()).length(world.rank()),
                             std::min<int64_t>(options.global_batch_size, world.size())});
  const DataIdentity::Content content = [held = reading_->shards] { return sample_content(*held); };
  reading_->data_identity = DataIdentity(world, options.compare_data ? content : nullptr, {});
}

ShardLoaderBase::ShardLoaderBase(ShardLoaderBase&&) noexcept = default;
ShardLoaderBase& ShardLoaderBase::operator=(ShardLoaderBase&&) noexcept = default;
ShardLoaderBase::~ShardLoaderBase() = default;

void ShardLoaderBase::start_pass(int64_t pass) {
  Reading& it = *reading_;
  it.move_to(pass, it.rows > 0 ? first_lanes(std::ssize(it.shards->files), it.rank, it.readers) : std::vector<Lane>());
}

std::string ShardLoaderBase::identity() const {
  return reading_->identity;
}

const Identity& ShardLoaderBase::detail_parts() const {
  return reading_->data_identity.get();
}

int64_t ShardLoaderBase::skipped() const {
  return reading_->skipped;
}

StateDict ShardLoaderBase::state_dict() const {
  StateDict state;
  state.set("pass", reading_->pass.value_or(0));
  state.set("lanes", at::tensor(encode_lanes(reading_->lanes), at::kLong));
  return state;
}

void ShardLoaderBase::load_state_dict(const StateDict& state) {
  reading_->move_to(state.get<int64_t>("pass"), lanes_in(state));
}

void ShardLoaderBase::load_state_dicts(const std::vector<StateDict>& states) {
  std::vector<Lane> all;
  for (const StateDict& state : states) std::ranges::move(lanes_in(state), std::back_inserter(all));
  Reading& it = *reading_;
  it.move_to(states.at(0).get<int64_t>("pass"),
             it.rows > 0 ? deal_lanes(all, it.rank, it.readers) : std::vector<Lane>());
}

std::shared_ptr<void> ShardLoaderBase::specimen() const {
  const Reading& it = *reading_;
  const auto make = [&](int64_t /*number*/) {
    LaneReader reader(it.shards, first_lanes(std::ssize(it.shards->files), 0, 1), it.seed, /*shuffles=*/false);
    bool found = false;
    const std::shared_ptr<void> batch = it.assemble([&](const Keep& keep) {
      for (std::optional<LaneReader::Drawn> drawn; !found && (drawn = reader.next());)
        found = decode_unless_skipped(*drawn, keep);
    });
    return found ? batch : nullptr;
  };
  return Delivery(make, 0, 1, {.workers = 0}, it.route).next();
}

std::shared_ptr<void> ShardLoaderBase::next_batch() {
  Reading& it = *reading_;
  if (it.pass && it.lanes.empty()) return nullptr;
  if (!it.delivery) it.start_delivery();
  std::shared_ptr<void> batch;
  try {
    batch = it.delivery->next();
  } catch (...) {
    it.move_to(*it.pass, it.lanes);  // So that another try begins with the batch that failed.
    throw;
  }
  if (!batch) {
    it.move_to(*it.pass, {});
    return nullptr;
  }
  BatchCutter::Outcome outcome = it.cutter->outcome_of(it.delivered++);
  it.lanes = std::move(outcome.after);
  it.skipped += outcome.skipped;
  return batch;
}

}  // namespace lockstep::detail
