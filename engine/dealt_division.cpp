#include <lockstep/engine/dealt_division.h>

#include <algorithm>
#include <span>

#include <ATen/ops/cat.h>

#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/supervised.h>

namespace lockstep::detail {
namespace {

/// Undefined unless the rows all have one shape.
at::Tensor joined_rows(const std::vector<SupervisedOutput>& pieces, at::Tensor SupervisedOutput::* member) {
  std::vector<at::Tensor> parts;
  for (const SupervisedOutput& piece : pieces) {
    if ((piece.*member).defined()) parts.push_back(piece.*member);
  }
  if (parts.size() < 2) return parts.empty() ? at::Tensor() : parts.front();
  const bool are_alike = std::ranges::all_of(parts, [&](const at::Tensor& part) {
    return part.dim() > 0 && part.sizes().slice(1) == parts.front().sizes().slice(1);
  });
  return are_alike ? at::cat(parts) : at::Tensor();
}

class PieceSource final : public Source {
 public:
  using Convert = std::shared_ptr<void> (*)(void* batch);

  PieceSource(const LoaderBase& loader, Convert convert)
      : loader_(loader.detail_in_pieces([] { return std::make_shared<AnyPieces>(); })), convert_(convert) {}

  [[nodiscard]] std::optional<int64_t> length() const override { return loader_.size(); }
  [[nodiscard]] std::string identity() const override { return loader_.identity(); }
  [[nodiscard]] Identity parts() const override { return loader_.detail_parts(); }
  [[nodiscard]] std::vector<int64_t> share_sizes() const override { return loader_.detail_share_sizes(); }

  void open(int64_t pass, int64_t skip) override {
    batches_.reset();
    batches_ = loader_.detail_start(pass, skip);
  }

  bool fetch(State& state) override {
    const auto pieces = std::static_pointer_cast<AnyPieces>(batches_->next());
    if (!pieces) return false;
    for (std::shared_ptr<void>& batch : pieces->detail_batches) batch = convert_(batch.get());
    state.detail_pieces = std::move(*pieces);
    return true;
  }

  void fetch_nothing(State& /*state*/) override { fail("in pieces, all ranks' DataLoaders need the same length"); }

 private:
  LoaderBase loader_;
  Convert convert_;
  std::shared_ptr<Delivery> batches_;
};

}  // namespace

std::unique_ptr<Source> make_piece_source(const LoaderBase& loader, std::shared_ptr<void> (*convert)(void* batch)) {
  return std::make_unique<PieceSource>(loader, convert);
}

DealtDivision::DealtDivision(const World& world, const DataLoaderOptions& options)
    : Division(world),
      tokens_(options.tokens),
      most_rows_(options.micro_batch_size.value_or(INT64_MAX)),
      most_tokens_(options.micro_batch_tokens.value_or(INT64_MAX)) {}

std::vector<DealtDivision::Cut> DealtDivision::in_turn(const std::vector<std::vector<Cut>>& of_ranks) {
  std::vector<Cut> cuts;
  for (size_t rank = 0; rank < of_ranks.size(); ++rank) {
    for (size_t number = rank; const Cut& piece : of_ranks[rank]) {
      cuts.resize(std::max(cuts.size(), number + 1));
      cuts[std::exchange(number, number + of_ranks.size())] = piece;
    }
  }
  return cuts;
}

int64_t DealtDivision::most_rows_of(int64_t length) const {
  return std::clamp<int64_t>(most_tokens_ / std::max<int64_t>(length, 1), 1, most_rows_);
}

AnyPieces DealtDivision::load(const Sampler& sampler, int64_t epoch, int64_t batch, bool /*may_draw*/,
                              c10::function_ref<std::shared_ptr<void>(const ShareRequest&)> read) const {
  ShareRequest request = sampler.request_rows(epoch, batch, 0, sampler.rows_of(epoch, batch));
  std::vector<int64_t> order = std::move(request.indices);
  if (!tokens_.empty()) std::ranges::stable_sort(order, std::greater(), [&](int64_t index) { return tokens_[index]; });
  const std::vector<Cut> cuts = cut(order);

  AnyPieces pieces;
  for (const auto [start, rows] : cuts)
    std::ranges::copy(std::span(order).subspan(start, rows), std::back_inserter(pieces.detail_order));
  for (int64_t number = rank_; number - rank_ < std::ssize(cuts); number += ranks_) {
    const Cut own = number < std::ssize(cuts) ? cuts[number] : Cut();
    request.indices.assign(order.begin() + own.start, order.begin() + own.start + own.rows);
    request.before = [&, count = std::ssize(order)](int64_t places) {
      return order[(own.start + count - places % count) % count];
    };
    pieces.detail_rounds.push_back(
        {.number = number, .seed = derive_seed(request.batch_seed, number), .is_filler = own.rows == 0});
    pieces.detail_batches.push_back(read(request));
  }
  return pieces;
}

std::unique_ptr<Source> DealtDivision::divide(std::unique_ptr<Source> data) const {
  if (std::unique_ptr<Source> pieces = data->in_pieces()) return pieces;
  // The other kinds are a DataLoader's own.
  fail(
      "exact mode needs a DataLoader. A stream, a ShardLoader, a generator or a range has no global batches to cut "
      "into pieces");
}

void DealtDivision::for_each(const std::vector<Piece>& rounds, c10::function_ref<void(size_t)> compute) const {
  for (size_t round = 0; round < rounds.size(); ++round) {
    const InPiece piece(rounds[round]);
    compute(round);
  }
}

SupervisedOutput DealtDivision::run(const std::vector<Piece>& rounds,
                                    c10::function_ref<SupervisedOutput(size_t, bool)> compute,
                                    Action /*end_batch*/) const {
  SupervisedOutput output;
  for_each(rounds, [&](size_t round) {
    SupervisedOutput piece = compute(round, round + 1 == rounds.size());
    piece.detail_piece = rounds[round];
    if (!rounds[round].is_filler) output.pieces.push_back(std::move(piece));
  });
  output.predictions = joined_rows(output.pieces, &SupervisedOutput::predictions);
  output.targets = joined_rows(output.pieces, &SupervisedOutput::targets);
  output.own_loss = joined_loss(output.pieces);
  return output;
}

std::string DealtDivision::refusal_to_change(const std::string& name, const at::Tensor& parameter) const {
  if (parameter.requires_grad()) return "";
  return concat("the forward pass changes the frozen parameter ", quote(name),
                ", which in exact mode, or with a DataLoader's micro_batch_size or tokens, it would do once for each ",
                "of a rank's pieces. Make it a buffer, or change it after the optimizer's step");
}

/// Metrics are updated within the piece, as a loop of the program's own updates them within `for_each`.
void DealtDivision::for_each_output(SupervisedOutput& output, c10::function_ref<void(SupervisedOutput&, int64_t)> take,
                                    Action end_batch) const {
  for (SupervisedOutput& piece : output.pieces) {
    const InPiece within(piece.detail_piece);
    take(piece, piece.detail_piece.number);
  }
  end_batch();
}

}  // namespace lockstep::detail
