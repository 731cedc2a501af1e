#pragma once

// The parts of a job's identity that say what its data is.

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/core/digest.h>
#include <lockstep/core/identity.h>
#include <lockstep/distributed/world.h>
#include <lockstep/engine/data/for_each_tensor.h>
#include <lockstep/engine/data/prefetcher.h>
#include <lockstep/engine/data/sampler.h>

namespace lockstep {

struct TarShards;

namespace detail {

template <class Dataset>
concept HasIdentity = requires(Dataset& dataset) {
  { dataset.identity() } -> std::convertible_to<std::string>;
};

template <class Dataset>
concept HasClasses = requires(Dataset& dataset) { std::string(*std::begin(dataset.classes())); };

/// Empty if it names none.
template <class Dataset>
std::vector<std::string> classes_of([[maybe_unused]] Dataset& dataset) {
  std::vector<std::string> names;
  if constexpr (HasClasses<Dataset>) {
    for (const auto& name : dataset.classes()) names.emplace_back(name);
  }
  return names;
}

/// Adds the tensors, whole numbers and texts of a batch of any type.
template <class Value>
void add_batch_to(Digest& digest, Value& value) {
  if constexpr (std::integral<Value>) {
    digest.add(static_cast<int64_t>(value));
  } else if constexpr (std::same_as<Value, std::string>) {
    if (value.find('/') == std::string::npos) digest.add(value);  // A path may be the node's own.
  } else if constexpr (requires {
                         requires std::same_as<Value, std::vector<typename Value::value_type>>;
                         value.data();
                       }) {
    for (auto& element : value) add_batch_to(digest, element);
  } else {
    for_each_tensor(value, [&](at::Tensor& tensor) { digest.add(tensor); });
  }
}

/// Loads the samples of a request, and adds them to the digest. It is as a Prefetcher's `Make`.
using DigestSamples = std::function<void(const ShareRequest&, Digest&)>;

/// The digest of a few of a dataset's samples, each loaded with a fixed random stream. LibTorch's generators are left
/// as they were. Nothing if a sample cannot be loaded, which its batch will report, or is not the same each time.
std::optional<std::string> sample_content(int64_t samples, const DigestSamples& load, const Prefetcher::Limits& limits,
                                          at::Device device);

/// The same of the first samples of a few shards, however those are packed.
std::optional<std::string> sample_content(const TarShards& shards);

/// A loader's parts. The data is first read when they are needed, which on a lone rank without checkpoints is never.
/// Copies share what has been found.
class DataIdentity {
 public:
  using Content = std::function<std::optional<std::string>()>;

  DataIdentity() = default;

  /// A collective, which throws unless all ranks have the same. Without `content`, nothing is compared.
  DataIdentity(const World& world, Content content, const std::vector<std::string>& classes);

  [[nodiscard]] const Identity& get() const;

 private:
  struct Shared {
    Content content;
    Identity identity;
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace detail
}  // namespace lockstep
