#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/data/source.h>

namespace lockstep::detail {
namespace {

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
    state.detail_pieces = *pieces;
    return true;
  }

  void fetch_nothing(State& /*state*/) override { fail("in exact mode, all ranks' DataLoaders need the same length"); }

 private:
  LoaderBase loader_;
  Convert convert_;
  std::shared_ptr<Delivery> batches_;
};

}  // namespace

std::unique_ptr<Source> make_piece_source(const LoaderBase& loader, std::shared_ptr<void> (*convert)(void* batch)) {
  return std::make_unique<PieceSource>(loader, convert);
}

}  // namespace lockstep::detail
