#pragma once

#include <filesystem>
#include <string>

#include <lockstep/engine/data/dataset.h>

namespace gpt {

/// A file's bytes as tokens, so any encoding works. Up to 4 GiB. With `warns`, it says if they are not UTF-8.
at::Tensor read_text(const std::filesystem::path& path, bool warns = false);

/// The tensor "tokens" of a safetensors file, as tokenize_text.py writes it. Throws if one is not in the vocabulary.
at::Tensor read_tokens(const std::filesystem::path& path, int64_t vocabulary);

/// Consecutive runs of `context` tokens, with each token's successor as its target.
class Windows {
 public:
  Windows(const at::Tensor& tokens, int64_t context) : rows_(tokens.unfold(0, context + 1, context)) {}

  [[nodiscard]] int64_t size() const { return rows_.size(); }
  [[nodiscard]] std::string identity() const { return rows_.identity(); }

  [[nodiscard]] lockstep::Batch fetch(const lockstep::BatchRequest& request) const {
    const at::Tensor rows = rows_.fetch(request).inputs.to(at::kLong);
    return {rows.slice(1, 0, -1), rows.slice(1, 1)};
  }

 private:
  lockstep::TensorDataset rows_;
};

struct Corpus {
  Windows train;
  Windows validation;
};

/// The last tenth of the windows is for validation: at least one, and at most 2,000. Throws unless there are two.
Corpus split(const at::Tensor& tokens, int64_t context);

}  // namespace gpt
