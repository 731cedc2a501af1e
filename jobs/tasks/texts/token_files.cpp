#include <lockstep/jobs/tasks/texts/token_files.h>

#include <lockstep/core/digest.h>
#include <lockstep/data/arrays.h>
#include <lockstep/engine/data/packing.h>
#include <lockstep/engine/data/padding.h>

namespace lockstep::jobs {
namespace {

// A piece's memory grows with its tokens, and with so many its products are at full speed.
constexpr int64_t kPieceTokensOnCpu = 1024;
constexpr int64_t kPieceTokensOnGpu = 4096;

struct LabelledTokens {
  at::Tensor tokens;
  at::Tensor learnt;
  at::Tensor starts;

  [[nodiscard]] int64_t size() const { return starts.size(0) - 1; }
  [[nodiscard]] int64_t start(int64_t index) const { return starts.const_data_ptr<int64_t>()[index]; }
  [[nodiscard]] int64_t length(int64_t index) const { return start(index + 1) - start(index); }

  [[nodiscard]] Batch get(int64_t index) const {
    const auto of_sample = [&](const at::Tensor& all) { return all.narrow(0, start(index), length(index)); };
    const at::Tensor ids = of_sample(tokens).to(at::kLong);
    return {ids, ids.masked_fill(of_sample(learnt).eq(0), kIgnoredTarget)};
  }

  [[nodiscard]] std::string identity() const { return Digest().add(tokens).add(learnt).add(starts).text(); }
};

class TokenFiles final : public Samples {
 public:
  TokenFiles(const std::filesystem::path& folder, const TokenLayout& layout)
      : samples_{map_raw(folder / "tokens.int32", at::kInt), map_raw(folder / "learnt.uint8", at::kByte),
                 map_raw(folder / "starts.int64", at::kLong)},
        layout_(layout) {
    const int64_t count = samples_.tokens.size(0);
    if (size() < 1 || samples_.start(size()) != count || samples_.learnt.size(0) != count)
      throw Error("the files in ", quote(folder.string()), " are not whole. Copy them again, or choose another out");
  }

  [[nodiscard]] int64_t size() const override { return samples_.size(); }

  [[nodiscard]] DataLoader<Batch> loader(const World& world, DataLoaderOptions options) const override {
    options.tokens.resize(static_cast<size_t>(size()));
    for (int64_t index = 0; int64_t& count : options.tokens) count = samples_.length(index++);
    options.micro_batch_tokens = world.device().is_cpu() ? kPieceTokensOnCpu : kPieceTokensOnGpu;
    // The preparation has tried the model.
    if (layout_.is_packed)
      return {world, samples_, options, PackCollate{.model_shifts_targets = true, .tries_model = false}};

    // No token attends to a later one, so the padding needs no mask.
    const PadCollate pad{.padding = static_cast<double>(layout_.padding_token)};
    return {world, samples_, options, [pad](const std::vector<Batch>& samples) {
              const Batch batch = pad(samples);
              return Batch{batch.inputs, batch.targets};
            }};
  }

  [[nodiscard]] std::string name(int64_t index) const override { return std::to_string(index); }

 private:
  LabelledTokens samples_;
  TokenLayout layout_;
};

}  // namespace

std::unique_ptr<Samples> open_token_files(const std::filesystem::path& folder, const TokenLayout& layout) {
  return std::make_unique<TokenFiles>(folder, layout);
}

}  // namespace lockstep::jobs
