// The Division of a loader with tokens. A piece costs its rows times its longest, and a fixed number of tokens more.
// Each rank gets a run of the batch, which is ordered longest first, so that the costliest share costs least.

#include <algorithm>
#include <span>

#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/engine/data/loader_options.h>
#include <lockstep/engine/dealt_division.h>

namespace lockstep::detail {
namespace {

// Each piece reads all weights and adds to all gradients. Both of those and a token's arithmetic grow with the model,
// so one ratio serves for a processor: about 25 bytes against 4 operations for each of DistilBERT's parameters. On a
// GPU the cost is that of launching the kernels, which is some milliseconds against some microseconds for a token.
constexpr int64_t kTokensForAPieceOnCpu = 48;
constexpr int64_t kTokensForAPieceOnGpu = 2048;

class TokenDivision final : public DealtDivision {
 public:
  TokenDivision(const World& world, const DataLoaderOptions& options)
      : DealtDivision(world, options),
        cost_of_piece_(world.device().is_cpu() ? kTokensForAPieceOnCpu : kTokensForAPieceOnGpu) {}

  /// Only the bounds, since the rest depends on which samples meet.
  [[nodiscard]] std::vector<int64_t> piece_sizes(int64_t rows) const override {
    return {ranks_ > 1 ? 0 : 1, 1, std::clamp<int64_t>(rows - ranks_ + 1, 1, most_rows_)};
  }

 private:
  /// The cheapest way to compute a share's first rows. Its last group of like length begins at `last_group`.
  struct Grouping {
    int64_t cost = 0;
    int64_t last_group = 0;
  };

  /// By the number of rows, from 0 to all that it has.
  using Share = std::vector<Grouping>;

  [[nodiscard]] int64_t pieces_for(int64_t rows, int64_t length) const { return (rows - 1) / most_rows_of(length) + 1; }

  /// As many of the first `lengths` as cost at most `budget`.
  [[nodiscard]] Share longest_share(std::span<const int64_t> lengths, int64_t budget) const {
    Share share(1);
    std::vector<int64_t> starts;  // A cut saves padding only where the length falls.
    for (int64_t row = 0; row < std::ssize(lengths); ++row) {
      if (row == 0 || lengths[row] < lengths[row - 1]) starts.push_back(row);
      Grouping best{.cost = INT64_MAX};
      for (const int64_t start : starts) {
        const int64_t rows = row + 1 - start;
        const int64_t cost =
            share[start].cost + rows * lengths[start] + pieces_for(rows, lengths[start]) * cost_of_piece_;
        if (cost < best.cost) best = {cost, start};
      }
      if (best.cost > budget) break;
      share.push_back(best);
    }
    return share;
  }

  /// One for each rank, or none if the budget is too small. Each leaves a row for every later rank, while it can.
  [[nodiscard]] std::vector<Share> shares_within(std::span<const int64_t> lengths, int64_t budget) const {
    std::vector<Share> shares;
    for (int later = ranks_ - 1; later >= 0; --later) {
      const int64_t left = std::ssize(lengths);
      shares.push_back(longest_share(lengths.first(std::max(left - later, std::min<int64_t>(left, 1))), budget));
      lengths = lengths.subspan(shares.back().size() - 1);
    }
    if (!lengths.empty()) shares.clear();
    return shares;
  }

  /// Those within the least budget that is enough.
  [[nodiscard]] std::vector<Share> even_shares(std::span<const int64_t> lengths) const {
    int64_t too_little = 0;
    int64_t enough = std::ssize(lengths) * (lengths.front() + cost_of_piece_);
    while (ranks_ > 1 && too_little + 1 < enough) {
      const int64_t budget = (too_little + enough) / 2;
      (shares_within(lengths, budget).empty() ? too_little : enough) = budget;
    }
    return shares_within(lengths, enough);
  }

  /// Longest first, for a share that begins at the row `first` of a batch of these `lengths`.
  [[nodiscard]] std::vector<Cut> pieces_of(const Share& share, int64_t first, std::span<const int64_t> lengths) const {
    std::vector<Cut> cuts;
    for (int64_t end = std::ssize(share) - 1; end > 0; end = share[end].last_group) {
      const int64_t start = share[end].last_group;
      const auto group =
          Partition::even(end - start, static_cast<int>(pieces_for(end - start, lengths[first + start])));
      for (int piece = group.parts() - 1; piece >= 0; --piece)
        cuts.push_back({first + start + group.start(piece), group.length(piece)});
    }
    std::ranges::reverse(cuts);
    return cuts;
  }

  [[nodiscard]] std::vector<Cut> cut(std::vector<int64_t>& indices) const override {
    std::vector<int64_t> lengths(indices.size());
    std::ranges::transform(indices, lengths.begin(), [&](int64_t index) { return tokens_[index]; });
    std::vector<std::vector<Cut>> cuts;
    for (int64_t first = 0; const Share& share : even_shares(lengths)) {
      cuts.push_back(pieces_of(share, first, lengths));
      first += std::ssize(share) - 1;
    }
    return in_turn(cuts);
  }

  int64_t cost_of_piece_;
};

}  // namespace

std::shared_ptr<const Division> make_division_by_tokens(const World& world, const DataLoaderOptions& options) {
  return std::make_shared<const TokenDivision>(world, options);
}

}  // namespace lockstep::detail
