#include <lockstep/engine/data/sampler.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/engine/data/loader_options.h>

namespace lockstep::detail {

struct Sampler::Tables {
  /// For `describe`.
  std::string summary;

  // With weights: their running sums, and the draws of an epoch.
  std::vector<double> sums;
  int64_t draws = 0;

  // With lengths: the samples from longest to shortest, and the places in that order where each length and each batch
  // begins. Both of those end with the count of samples.
  std::vector<int64_t> by_length;
  std::vector<int64_t> length_starts;
  std::vector<int64_t> batch_starts;
};

namespace {

template <class Number>
std::string checksum_of(const std::vector<Number>& numbers) {
  uint64_t hash = 0;
  for (const Number number : numbers) hash = derive_seed(hash, std::bit_cast<uint64_t>(number));
  return concat("checksum ", std::hex, hash >> 32U);
}

Sampler::Tables weighted_tables(const DataLoaderOptions& options) {
  Sampler::Tables tables{.sums = options.weights,
                         .draws = options.samples_per_epoch.value_or(std::ssize(options.weights))};
  std::partial_sum(tables.sums.begin(), tables.sums.end(), tables.sums.begin());
  if (std::ranges::min(options.weights) < 0 || !std::isnormal(tables.sums.back()))
    fail("DataLoader's weights must be finite and not negative, and not all 0");
  if (tables.draws < 1) fail("DataLoader's samples_per_epoch must be 1 or more, not ", tables.draws);
  tables.summary = concat(", ", tables.draws, " drawn by weights of ", checksum_of(options.weights));
  return tables;
}

Sampler::Tables length_tables(const DataLoaderOptions& options) {
  const std::vector<int64_t>& lengths = options.lengths;
  Sampler::Tables tables{.by_length = std::vector<int64_t>(lengths.size())};
  std::iota(tables.by_length.begin(), tables.by_length.end(), 0);
  std::ranges::stable_sort(tables.by_length, std::greater(), [&](int64_t index) { return lengths[index]; });
  const auto length_at = [&](int64_t place) { return lengths[tables.by_length[place]]; };
  const int64_t count = std::ssize(lengths);
  if (length_at(count - 1) < 0)
    fail("sample ", tables.by_length.back(), " cannot have the length ", length_at(count - 1));
  if (options.max_tokens && std::max<int64_t>(length_at(0), 1) > *options.max_tokens)
    fail("sample ", tables.by_length[0], " has the length ", length_at(0),
         ", which is past DataLoader's max_tokens of ", *options.max_tokens);

  for (int64_t place = 0; place < count; ++place) {
    if (place == 0 || length_at(place) != length_at(place - 1)) tables.length_starts.push_back(place);
  }
  for (int64_t place = 0; place < count;) {
    tables.batch_starts.push_back(place);
    place += std::min(count, options.max_tokens ? *options.max_tokens / std::max<int64_t>(length_at(place), 1)
                                                : options.global_batch_size);
  }
  tables.length_starts.push_back(count);
  tables.batch_starts.push_back(count);
  tables.summary = concat(", by lengths of ", checksum_of(lengths),
                          options.max_tokens ? concat(", up to ", *options.max_tokens, " tokens") : "");
  return tables;
}

}  // namespace

Sampler Sampler::of(int64_t samples, const DataLoaderOptions& options, uint64_t usual_seed) {
  Sampler sampler{samples, options.global_batch_size, options.shuffle, options.drop_last,
                  options.seed.value_or(usual_seed)};
  const bool has_weights = !options.weights.empty();
  const bool has_lengths = !options.lengths.empty();
  if (has_weights && has_lengths) fail("DataLoader's weights do not go with its lengths");
  if (options.samples_per_epoch && !has_weights) fail("DataLoader's samples_per_epoch needs its weights");
  if (options.max_tokens && (!has_lengths || options.global_batch_size != 1))
    fail("DataLoader's max_tokens needs its lengths, and takes the place of its global_batch_size");
  if (has_lengths && options.drop_last)
    fail("DataLoader's drop_last does not go with its lengths: it would always drop the shortest");
  if (!has_weights && !has_lengths) return sampler;

  if (const size_t count = options.weights.size() + options.lengths.size(); std::cmp_not_equal(count, samples))
    fail("DataLoader has ", count, has_weights ? " weights" : " lengths", " for ", samples, " samples");
  sampler.tables = std::make_shared<const Tables>(has_weights ? weighted_tables(options) : length_tables(options));
  if (options.max_tokens) sampler.global_batch_size = sampler.span_of(0).second;
  return sampler;
}

Sampler Sampler::in_order() const {
  return {.samples = samples, .global_batch_size = global_batch_size, .seed = seed};
}

bool Sampler::goes_by_length() const {
  return tables && !tables->by_length.empty();
}

int64_t Sampler::draws() const {
  return tables && !goes_by_length() ? tables->draws : samples;
}

int64_t Sampler::batch_count() const {
  if (goes_by_length()) return std::ssize(tables->batch_starts) - 1;
  return draws() / global_batch_size + (!drop_last && draws() % global_batch_size > 0 ? 1 : 0);
}

std::pair<int64_t, int64_t> Sampler::span_of(int64_t batch) const {
  if (goes_by_length())
    return {tables->batch_starts.at(batch), tables->batch_starts.at(batch + 1) - tables->batch_starts[batch]};
  const int64_t first = batch * global_batch_size;
  return {first, std::clamp<int64_t>(draws() - first, 0, global_batch_size)};
}

int64_t Sampler::index_at(int64_t position, uint64_t key) const {
  if (!tables) return shuffle ? static_cast<int64_t>(permute(position, samples, key)) : position;
  if (!goes_by_length()) {
    const double point = SampleRandom(derive_seed(derive_seed(key, 3), position)).uniform() * tables->sums.back();
    return std::ranges::upper_bound(tables->sums, point) - tables->sums.begin();
  }
  if (!shuffle) return tables->by_length[position];
  const auto end = std::ranges::upper_bound(tables->length_starts, position);
  const int64_t start = *(end - 1);
  return tables->by_length[start + permute(position - start, *end - start, derive_seed(derive_seed(key, 3), start))];
}

std::pair<int64_t, int64_t> Sampler::span_in(int64_t epoch, int64_t batch) const {
  if (!goes_by_length() || !shuffle) return span_of(batch);
  return span_of(static_cast<int64_t>(permute(batch, batch_count(), derive_seed(seed, epoch))));
}

ShareRequest Sampler::request(int64_t epoch, int64_t batch, int rank, int world_size) const {
  const auto shares = Partition::even(rows_of(epoch, batch), world_size);
  return request_rows(epoch, batch, shares.start(rank), shares.length(rank));
}

ShareRequest Sampler::request_rows(int64_t epoch, int64_t batch, int64_t start, int64_t many) const {
  const uint64_t key = derive_seed(seed, epoch);
  const auto [first, rows] = span_in(epoch, batch);
  const int64_t taken = std::clamp<int64_t>(rows - start, 0, many);

  ShareRequest request{{.indices = std::vector<int64_t>(taken), .epoch_seed = derive_seed(key, 0)},
                       derive_seed(derive_seed(key, 1), batch),
                       rows};
  // A sample that is drawn again in another batch is to be augmented anew.
  if (tables && !goes_by_length()) request.epoch_seed = derive_seed(derive_seed(key, 2), batch);
  for (int64_t position = first + start; int64_t& index : request.indices) index = index_at(position++, key);
  request.before = [sampler = *this, key, start, origin = first, count = rows](int64_t places) {
    return sampler.index_at(origin + (start + count - places % count) % count, key);
  };
  return request;
}

std::set<int64_t> Sampler::batch_sizes() const {
  std::set<int64_t> sizes;
  const int64_t last = batch_count() - 1;
  for (int64_t batch = 0; batch <= last; batch += goes_by_length() ? 1 : std::max<int64_t>(last, 1))
    sizes.insert(span_of(batch).second);
  return sizes;
}

std::string Sampler::describe() const {
  return concat(samples, " samples in batches of ", global_batch_size, tables ? tables->summary : "",
                shuffle ? ", shuffled" : "", drop_last ? ", dropping the last" : "", ", seed ", seed);
}

}  // namespace lockstep::detail
