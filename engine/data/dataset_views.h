#pragma once

// Datasets that are made of others.

#include <array>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <lockstep/engine/data/data_identity.h>
#include <lockstep/engine/data/dataset.h>
#include <lockstep/engine/data/for_each_tensor.h>

namespace lockstep {
namespace detail {

/// One sample of any dataset. That of one which fetches whole batches is a Batch without the first dimension.
template <class Dataset>
auto sample_of(Dataset& dataset, int64_t index, [[maybe_unused]] SampleRandom& random) {
  if constexpr (TakesRandom<Dataset>) {
    return dataset.get(index, random);
  } else if constexpr (requires { dataset.get(index); }) {
    return dataset.get(index);
  } else {
    Batch one = dataset.fetch(BatchRequest{{index}, random()});
    for_each_tensor(one, [](at::Tensor& tensor) { tensor = tensor[0]; });
    return one;
  }
}

}  // namespace detail

/// The samples of a dataset at some indices, such as a part from `random_split`.
template <class Dataset>
class Subset {
 public:
  Subset(Dataset dataset, std::vector<int64_t> indices) : dataset_(std::move(dataset)), indices_(std::move(indices)) {
    const int64_t samples = detail::size_of(dataset_);
    for (const int64_t index : indices_) {
      if (index < 0 || index >= samples)
        detail::fail("Subset has the index ", index, ", but its dataset has ", samples, " samples");
    }
  }

  [[nodiscard]] int64_t size() const { return std::ssize(indices_); }
  auto get(int64_t index, SampleRandom& random) { return detail::sample_of(dataset_, indices_.at(index), random); }

  auto fetch(BatchRequest request)
    requires requires(Dataset& dataset) { dataset.fetch(request); }
  {
    for (int64_t& index : request.indices) index = indices_.at(index);
    return dataset_.fetch(request);
  }

  [[nodiscard]] std::string identity() const
    requires detail::HasIdentity<const Dataset>
  {
    Digest digest;
    for (const int64_t index : indices_) digest.add(index);
    return digest.add(std::string(dataset_.identity())).text();
  }

  [[nodiscard]] std::vector<std::string> classes() const { return detail::classes_of(dataset_); }

 private:
  Dataset dataset_;
  std::vector<int64_t> indices_;
};

/// The samples of several datasets, one after another. They must be of one type.
template <class... Datasets>
class ConcatDataset {
 public:
  explicit ConcatDataset(Datasets... datasets)
      : sizes_{detail::size_of(datasets)...}, datasets_(std::move(datasets)...) {}

  [[nodiscard]] int64_t size() const {
    return std::apply([](auto... each) { return (each + ...); }, sizes_);
  }

  template <size_t First = 0>
  auto get(int64_t index, SampleRandom& random) {
    if constexpr (First + 1 < sizeof...(Datasets)) {
      if (index >= sizes_[First]) return get<First + 1>(index - sizes_[First], random);
    }
    return detail::sample_of(std::get<First>(datasets_), index, random);
  }

  [[nodiscard]] std::string identity() const
    requires(detail::HasIdentity<const Datasets> && ...)
  {
    Digest digest;
    std::apply([&](const auto&... each) { (digest.add(std::string(each.identity())), ...); }, datasets_);
    return digest.text();
  }

  /// Those of each dataset in turn, but for one that repeats all that came before.
  [[nodiscard]] std::vector<std::string> classes() const {
    std::vector<std::string> all;
    const auto append = [&](const std::vector<std::string>& names) {
      if (names != all) all.insert(all.end(), names.begin(), names.end());
    };
    std::apply([&](const auto&... each) { (append(detail::classes_of(each)), ...); }, datasets_);
    return all;
  }

 private:
  std::array<int64_t, sizeof...(Datasets)> sizes_;
  std::tuple<Datasets...> datasets_;
};

}  // namespace lockstep
