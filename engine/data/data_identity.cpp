#include <lockstep/engine/data/data_identity.h>

#include <algorithm>

#include <lockstep/core/generators.h>
#include <lockstep/core/stream.h>
#include <lockstep/data/shards/tar_reader.h>
#include <lockstep/distributed/job_identity.h>

namespace lockstep::detail {
namespace {

/// The most samples, or shards, that are read.
constexpr int64_t kMostSampled = 8;

/// The one of `count` that is sampled in that `place`, from the first to the last.
int64_t spread_over(int64_t count, int64_t place) {
  return count <= kMostSampled ? place : (count - 1) * place / (kMostSampled - 1);
}

}  // namespace

std::optional<std::string> sample_content(int64_t samples, const DigestSamples& load, const Prefetcher::Limits& limits,
                                          at::Device device) {
  // With two, a dataset that augments one sample in twenty by a generator of its own would often seem to be fixed.
  constexpr int64_t kReadings = 3;
  const int64_t count = std::min(samples, kMostSampled);
  const auto read = [=, seeds = limits.workers == 0](int64_t number) -> std::shared_ptr<void> {
    if (!device.is_cpu()) use_device(device);
    if (seeds) seed_generators_of(device, number / kReadings);
    try {
      Digest digest;
      load({{{spread_over(samples, number / kReadings)}}}, digest);
      return std::make_shared<std::string>(digest.text());
    } catch (...) {
      return nullptr;
    }
  };
  const KeepGenerators kept(device);
  Prefetcher readings(read, 0, count * kReadings, limits);
  Digest all;
  std::string previous;
  for (int64_t number = 0; number < count * kReadings; ++number) {
    const auto text = std::static_pointer_cast<std::string>(readings.next());
    if (!text || (number % kReadings > 0 && *text != previous)) return std::nullopt;
    all.add(previous = *text);
  }
  return all.text();
}

std::optional<std::string> sample_content(const TarShards& shards) try {
  constexpr int64_t kMostSamplesOfShard = 64;
  constexpr int64_t kEnoughBytesOfShard = int64_t{256} << 10U;
  const int64_t count = std::ssize(shards.files);
  Digest digest;
  for (int64_t place = 0; place < std::min(count, kMostSampled); ++place) {
    const auto reader = open_tar(shards.files[spread_over(count, place)], {}, shards.max_sample_bytes);
    for (int64_t taken = 0, bytes = 0; taken < kMostSamplesOfShard && bytes < kEnoughBytesOfShard; ++taken) {
      const std::optional<TarSample> sample = reader->next();
      if (!sample) break;
      for (const auto& [extension, contents] : sample->files) {
        digest.add(extension).add(contents);
        bytes += std::ssize(contents);
      }
    }
  }
  return digest.text();
} catch (const Error&) {
  return std::nullopt;
}

DataIdentity::DataIdentity(const World& world, Content content, const std::vector<std::string>& classes) {
  std::vector<std::string> names(classes.size());
  std::ranges::transform(classes, names.begin(), quote);
  if (!names.empty()) shared_->identity.set_list("the classes", std::move(names), IfChanged::Refuse);
  const bool compares = content != nullptr;
  shared_->content = std::move(content);
  if (world.size() == 1) return;
  check_same_identity(world.labelled("the loader's check of the data"), compares ? get() : Identity(),
                      "Every rank needs the same data, so give each the same files, and make random data from one "
                      "seed. If the ranks' data differs on purpose, turn the loader's compare_data off");
}

const Identity& DataIdentity::get() const {
  if (!shared_->content) return shared_->identity;
  if (const std::optional<std::string> text = shared_->content()) shared_->identity.set("the data", *text);
  shared_->content = nullptr;
  return shared_->identity;
}

}  // namespace lockstep::detail
