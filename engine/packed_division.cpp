// The Division of a loader that packs its samples. A piece costs the sum of its tokens, so a share may be any of the
// batch's samples. It is one piece, or as few even ones as the bounds allow.

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <queue>
#include <tuple>

#include <lockstep/engine/data/loader_options.h>
#include <lockstep/engine/dealt_division.h>

namespace lockstep::detail {
namespace {

constexpr int kPassesOfExchange = 4;

/// Two packs try every way to share out this many of their shortest samples.
constexpr size_t kSamplesInExchange = 10;

class PackedDivision final : public DealtDivision {
 public:
  PackedDivision(const World& world, const DataLoaderOptions& options) : DealtDivision(world, options) {}

  [[nodiscard]] std::vector<int64_t> piece_sizes(int64_t /*rows*/) const override { return {ranks_ > 1 ? 0 : 1, 1}; }

 private:
  /// Its samples are longest first.
  struct Pack {
    std::vector<int64_t> samples;
    int64_t tokens = 0;
  };

  void add(Pack& pack, int64_t sample) const {
    pack.samples.push_back(sample);
    pack.tokens += tokens_[sample];
  }

  /// Makes the larger of the two as small as an exchange can.
  void exchange(Pack& one, Pack& other, int64_t most_samples) const {
    std::array<Pack, 2> kept{one, other};
    std::vector<int64_t> loose;
    const auto shortest = [&](const Pack& pack) {
      return pack.samples.empty() ? INT64_MAX : tokens_[pack.samples.back()];
    };
    while (loose.size() < std::min(kSamplesInExchange, one.samples.size() + other.samples.size())) {
      Pack& giver = kept.at(shortest(kept[1]) < shortest(kept[0]) ? 1 : 0);
      giver.tokens -= shortest(giver);
      loose.push_back(giver.samples.back());
      giver.samples.pop_back();
    }

    // A choice has a bit for each loose sample that goes to the first.
    std::vector<int64_t> tokens_of_first{kept[0].tokens};
    for (const int64_t sample : loose) {
      for (size_t choice = 0, count = tokens_of_first.size(); choice < count; ++choice)
        tokens_of_first.push_back(tokens_of_first[choice] + tokens_[sample]);
    }
    std::optional<size_t> best;
    int64_t least = std::max(one.tokens, other.tokens);
    for (size_t choice = 0; choice < tokens_of_first.size(); ++choice) {
      const int64_t larger = std::max(tokens_of_first[choice], one.tokens + other.tokens - tokens_of_first[choice]);
      const int taken = std::popcount(choice);
      if (larger >= least || std::ssize(kept[0].samples) + taken > most_samples ||
          std::ssize(kept[1].samples) + std::ssize(loose) - taken > most_samples)
        continue;
      least = larger;
      best = choice;
    }
    if (!best) return;
    for (size_t bit = loose.size(); bit-- > 0;) add(kept.at((*best >> bit & 1U) != 0 ? 0 : 1), loose[bit]);
    one = std::move(kept[0]);
    other = std::move(kept[1]);
  }

  /// The largest comes first. Each sample goes to the smallest so far, and then the large exchange with the small.
  [[nodiscard]] std::vector<Pack> even_packs(const std::vector<int64_t>& samples, size_t count,
                                             int64_t most_samples) const {
    std::vector<Pack> packs(count);
    using Load = std::tuple<int64_t, size_t, size_t>;  // A pack's tokens, samples and number.
    std::priority_queue<Load, std::vector<Load>, std::greater<>> with_room;
    for (size_t number = 0; number < count; ++number) with_room.emplace(0, 0, number);
    for (const int64_t sample : samples) {
      const size_t number = std::get<2>(with_room.top());
      with_room.pop();
      Pack& pack = packs[number];
      add(pack, sample);
      if (std::ssize(pack.samples) < most_samples) with_room.emplace(pack.tokens, pack.samples.size(), number);
    }
    for (int pass = 0; true; ++pass) {
      std::ranges::stable_sort(packs, std::greater(), &Pack::tokens);
      if (pass == kPassesOfExchange) return packs;
      for (size_t large = 0; large < count / 2; ++large) exchange(packs[large], packs[count - 1 - large], most_samples);
    }
  }

  [[nodiscard]] std::vector<Pack> pieces_of(const Pack& share) const {
    if (share.samples.empty()) return {};
    int64_t tokens = 0;
    for (const int64_t sample : share.samples) tokens += std::min(tokens_[sample], most_tokens_);
    const auto fits = [&](const Pack& piece) { return piece.tokens <= most_tokens_ || piece.samples.size() == 1; };
    const int64_t samples = std::ssize(share.samples);
    for (int64_t count = std::max((tokens - 1) / most_tokens_, (samples - 1) / most_rows_) + 1; true;
         count = std::min(count + 1 + count / 16, samples)) {
      std::vector<Pack> pieces = even_packs(share.samples, count, most_rows_);
      if (std::ranges::all_of(pieces, fits)) return pieces;
    }
  }

  [[nodiscard]] std::vector<Cut> cut(std::vector<int64_t>& indices) const override {
    const std::vector<Pack> shares = even_packs(std::exchange(indices, {}), ranks_, INT64_MAX);
    std::vector<std::vector<Cut>> cuts(ranks_);
    for (int rank = 0; rank < ranks_; ++rank) {
      for (const Pack& piece : pieces_of(shares[rank])) {
        cuts[rank].push_back({std::ssize(indices), std::ssize(piece.samples)});
        indices.insert(indices.end(), piece.samples.begin(), piece.samples.end());
      }
    }
    return in_turn(cuts);
  }
};

}  // namespace

std::shared_ptr<const Division> make_packed_division(const World& world, const DataLoaderOptions& options) {
  return std::make_shared<const PackedDivision>(world, options);
}

}  // namespace lockstep::detail
