#include <algorithm>

#include <ATen/ops/from_blob.h>
#include <nlohmann/json.hpp>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/core/log.h>
#include <lockstep/formats/safetensors.h>

#include "gpt/corpus.h"

namespace gpt {

using lockstep::Error;
using lockstep::quote;

namespace {

/// Judges by the lines in the first megabyte. UTF-16 of English is valid UTF-8, but for its zeroes.
bool is_utf8_text(const std::string& bytes) {
  const std::string start = bytes.substr(0, bytes.find('\n', size_t{1} << 20U));
  try {
    static_cast<void>(nlohmann::json(start).dump());
  } catch (const nlohmann::json::type_error&) {
    return false;
  }
  return start.find('\0') == std::string::npos;
}

}  // namespace

at::Tensor read_text(const std::filesystem::path& path, bool warns) {
  const auto bytes = std::make_shared<std::string>(lockstep::read_file(path, uint64_t{4} << 30U));
  if (warns && !is_utf8_text(*bytes)) {
    lockstep::log::warning(quote(path.string()),
                           " is not UTF-8 text, and the model will learn its raw bytes. If it is compressed or in "
                           "another encoding, such as UTF-16, convert it first");
  }
  return at::from_blob(bytes->data(), {std::ssize(*bytes)}, [bytes](void* /*data*/) {}, at::kByte);
}

at::Tensor read_tokens(const std::filesystem::path& path, int64_t vocabulary) {
  at::Tensor tokens = lockstep::load_safetensors(path).tensors["tokens"];
  if (!tokens.defined() || tokens.dim() != 1 ||
      (tokens.scalar_type() != at::kInt && tokens.scalar_type() != at::kLong)) {
    throw Error(quote(path.string()), " must hold 'tokens', of int32 or int64 in one dimension, but that is ",
                tokens.defined() ? c10::str(tokens.scalar_type(), tokens.sizes()) : "missing",
                ". tokenize_text.py writes such a file");
  }
  if (const at::Tensor wrong = tokens.lt(0).logical_or(tokens.ge(vocabulary)).nonzero(); wrong.numel() > 0) {
    const auto place = wrong[0].item<int64_t>();
    throw Error(quote(path.string()), " has the token ", tokens[place].item<int64_t>(), " at index ", place,
                ", but the model's are from 0 to ", vocabulary - 1, ". Make it with this model's tokenizer");
  }
  return tokens;
}

Corpus split(const at::Tensor& tokens, int64_t context) {
  const int64_t windows = (tokens.numel() - 1) / context;
  if (windows < 2) {
    throw Error("the data has ", tokens.numel(), " tokens, but a context of ", context, " needs ", 2 * context + 1,
                " to train and validate. Give more, or lower --context");
  }
  const int64_t boundary = (windows - std::clamp<int64_t>(windows / 10, 1, 2000)) * context;
  return {{tokens.slice(0, 0, boundary + 1), context}, {tokens.slice(0, boundary), context}};
}

}  // namespace gpt
