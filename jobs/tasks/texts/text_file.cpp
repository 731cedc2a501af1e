#include <lockstep/jobs/tasks/texts/text_file.h>

#include <algorithm>
#include <span>
#include <utility>

#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <lockstep/core/digest.h>
#include <lockstep/data/arrays.h>

namespace lockstep::jobs {
namespace {

/// Rows of different lengths, end to end.
template <class Element>
struct RaggedRows {
  at::Tensor elements;
  at::Tensor starts;  ///< And the end of the last.

  [[nodiscard]] int64_t size() const { return starts.size(0) - 1; }

  std::span<const Element> operator[](int64_t row) const {
    const int64_t* start = starts.const_data_ptr<int64_t>() + row;
    return {elements.const_data_ptr<Element>() + start[0], static_cast<size_t>(start[1] - start[0])};
  }
};

/// A dataset whose batches are padded only as far as their longest text.
struct PaddedTexts {
  RaggedRows<int32_t> tokens;
  at::Tensor labels;  ///< May be undefined.
  TextPadding padding;
  int64_t multiple = 1;

  [[nodiscard]] int64_t size() const { return tokens.size(); }

  [[nodiscard]] int64_t padded_length(int64_t index) const {
    return std::clamp((std::ssize(tokens[index]) + multiple - 1) / multiple * multiple, padding.least, padding.most);
  }

  [[nodiscard]] Batch fetch(const BatchRequest& request) const {
    const int64_t rows = std::ssize(request.indices);
    int64_t length = padding.least;
    for (const int64_t index : request.indices) length = std::max(length, padded_length(index));

    Batch batch{at::full({rows, length}, padding.token, at::kLong)};
    const at::Tensor mask = at::zeros({rows, length}, at::kLong);
    for (int64_t row = 0; row < rows; ++row) {
      const std::span<const int32_t> text = tokens[request.indices[static_cast<size_t>(row)]];
      std::ranges::copy(text, batch.inputs.data_ptr<int64_t>() + row * length);
      std::fill_n(mask.data_ptr<int64_t>() + row * length, text.size(), 1);
    }
    if (padding.has_mask) batch.fields.add("attention_mask", mask);
    if (labels.defined()) batch.targets = labels.index_select(0, at::tensor(request.indices));
    return batch;
  }

  [[nodiscard]] std::string identity() const {
    Digest digest;
    if (labels.defined()) digest.add(labels);
    return digest.add(tokens.elements).add(tokens.starts).text();
  }
};

class TextFile final : public Samples {
 public:
  TextFile(TensorMap file, const TextPadding& padding)
      : texts_{{file.at("tokens"), file.at("token_starts")}, file["labels"], padding},
        strings_{file.at("strings"), file.at("string_starts")} {}

  [[nodiscard]] int64_t size() const override { return texts_.size(); }

  [[nodiscard]] DataLoader<Batch> loader(const World& world, DataLoaderOptions options) const override {
    PaddedTexts texts = texts_;
    if (!world.device().is_cpu()) texts.multiple = 64;  // cuDNN's attention plans anew for every shape.
    options.tokens.resize(static_cast<size_t>(size()));
    for (int64_t index = 0; int64_t& count : options.tokens) count = texts.padded_length(index++);
    return {world, std::move(texts), options};
  }

  [[nodiscard]] std::string name(int64_t index) const override { return string(2 * index); }
  [[nodiscard]] Exhibit exhibit(int64_t index) const override { return {.text = string(2 * index + 1)}; }

 private:
  [[nodiscard]] std::string string(int64_t row) const {
    const std::span<const uint8_t> bytes = strings_[row];
    return {bytes.begin(), bytes.end()};
  }

  PaddedTexts texts_;
  RaggedRows<uint8_t> strings_;  ///< Each text, and then where it was found.
};

}  // namespace

std::unique_ptr<Samples> open_text_file(const std::filesystem::path& file, const TextPadding& padding) {
  return std::make_unique<TextFile>(map_safetensors(file).tensors, padding);
}

}  // namespace lockstep::jobs
