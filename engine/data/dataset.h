#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include <lockstep/core/error.h>
#include <lockstep/data/sample.h>
#include <lockstep/engine/data/batch_conversion.h>
#include <lockstep/engine/data/sampler.h>

// A dataset has `size()`, and one of these, which workers call from several threads at once:
//
//   Sample get(int64_t index)                        as a `torch::data::Dataset` has
//   Sample get(int64_t index, SampleRandom& random)  for random augmentation
//   Batch fetch(const BatchRequest& request)         for a whole batch at once
//   auto get_batch(c10::ArrayRef<size_t> indices)    as the result of `torch::data`'s `map` has
//
// It may also have these, by which ranks and resumes tell it from another:
//
//   std::string identity()                           a text for its content. Without it, a few samples are read
//   std::vector<std::string> classes()               their names, in the order of their labels

namespace lockstep {

/// Tensors in memory, with a sample in each row. A batch costs one indexing of each.
class TensorDataset {
 public:
  explicit TensorDataset(at::Tensor inputs, at::Tensor targets = {});

  /// For a model of several inputs, as in `TensorDataset({{"input_ids", ids}, {"attention_mask", mask}}, labels)`.
  TensorDataset(std::initializer_list<TensorTree::Field> inputs, at::Tensor targets)
      : TensorDataset(Batch::from_arguments(inputs, std::move(targets))) {}

  /// Takes the targets from among the fields, as `Batch::from_fields` does.
  template <detail::FieldsOfTensors Fields>
  explicit TensorDataset(const Fields& fields) : TensorDataset(Batch::from_fields(fields)) {}

  template <std::same_as<Batch> Whole>
  explicit TensorDataset(Whole all) : all_(std::move(all)) {
    check();
  }

  [[nodiscard]] int64_t size() const { return all_.sample_count(); }
  [[nodiscard]] Batch fetch(const BatchRequest& request) const;

  /// A Digest of the tensors.
  [[nodiscard]] std::string identity() const;

 private:
  void check();

  Batch all_;
};

namespace detail {

/// An error that already names its sample.
class SampleError : public Error {
 public:
  using Error::Error;
};

/// Tensors that read as an input and perhaps a target: a Batch, a `torch::data::Example`, a pair, a TensorTree, or one
/// tensor.
template <class Sample>
concept TensorSample = std::same_as<Sample, Batch> || std::same_as<Sample, at::Tensor> ||
                       std::same_as<Sample, TensorTree> || std::same_as<Sample, std::pair<at::Tensor, at::Tensor>> ||
                       std::same_as<Sample, std::tuple<at::Tensor, at::Tensor>> || requires(const Sample& sample) {
                         requires std::same_as<decltype(sample.data), at::Tensor>;
                         typename Sample::TargetType;
                       };

template <TensorSample Sample>
Batch as_batch(const Sample& sample) {
  if constexpr (std::same_as<Sample, Batch> || std::same_as<Sample, at::Tensor>) {
    return Batch{sample};
  } else if constexpr (std::same_as<Sample, TensorTree>) {
    return Batch::from_fields(sample);
  } else if constexpr (requires { sample.target; }) {
    return {sample.data, sample.target};
  } else if constexpr (requires { sample.data; }) {
    return {sample.data};
  } else {
    return {std::get<0>(sample), std::get<1>(sample)};
  }
}

template <TensorSample Sample>
std::vector<Batch> as_batches(const std::vector<Sample>& samples) {
  std::vector<Batch> converted;
  converted.reserve(samples.size());
  for (const Sample& sample : samples) converted.push_back(as_batch(sample));
  return converted;
}

/// A batch of images in channels-last. Each is copied in as it comes, while it is in the cache.
class ImageStack {
 public:
  void reserve(size_t count) { capacity_ = static_cast<int64_t>(count); }
  void push_back(const ImageSample& sample);
  [[nodiscard]] bool empty() const { return count_ == 0; }
  [[nodiscard]] Batch batch() const;

 private:
  int64_t capacity_ = 0;
  int64_t count_ = 0;
  at::Tensor images_, labels_;
};

/// Stacks tensor samples and images into a Batch, and leaves samples of any other kind in their vector.
struct DefaultCollate {
  Batch operator()(std::vector<ImageSample>&& samples) const;
  Batch operator()(ImageStack&& images) const { return images.batch(); }

  template <class Sample>
  auto operator()(std::vector<Sample>&& samples) const {
    if constexpr (TensorSample<Sample>) {
      return stack(as_batches(samples));
    } else {
      return std::move(samples);
    }
  }
};

template <class Dataset>
int64_t size_of(Dataset& dataset) {
  if constexpr (requires { dataset.size().has_value(); }) {
    const auto size = dataset.size();
    if (!size.has_value())
      fail("DataLoader needs a dataset that knows its size. An engine can run over a generator instead");
    return static_cast<int64_t>(*size);
  } else {
    return static_cast<int64_t>(dataset.size());
  }
}

template <class Dataset>
concept TakesRandom = requires(Dataset& dataset, SampleRandom& random) { dataset.get(0, random); };

template <class Dataset>
auto load_sample(Dataset& dataset, const BatchRequest& request, int64_t index) {
  try {
    if constexpr (TakesRandom<Dataset>) {
      SampleRandom random = request.random(index);
      return dataset.get(index, random);
    } else {
      return dataset.get(index);
    }
  } catch (const SkipSample&) {
    throw;
  } catch (...) {
    throw SampleError(concat("sample ", index, " of the dataset could not be loaded: ", message_of()));
  }
}

/// Throws SkipSample if every sample does.
template <class Dataset, class Collate>
auto load_batch(Dataset& dataset, Collate& collate, const ShareRequest& request) {
  if constexpr (requires { dataset.fetch(request); }) {
    static_assert(std::same_as<Collate, DefaultCollate>, "a dataset that fetches whole batches needs no collation");
    return dataset.fetch(request);
  } else if constexpr (TakesRandom<Dataset> || requires { dataset.get(0); }) {
    using Sample = decltype(load_sample(dataset, request, 0));
    constexpr bool kStacksImages = std::same_as<Sample, ImageSample> && std::same_as<Collate, DefaultCollate>;
    std::conditional_t<kStacksImages, ImageStack, std::vector<Sample>> samples;
    samples.reserve(request.indices.size());
    for (const int64_t& index : request.indices) {
      try {
        samples.push_back(load_sample(dataset, request, index));
      } catch (const SkipSample&) {
        if (samples.empty() && &index == &request.indices.back()) throw;
      }
    }
    return collate(std::move(samples));
  } else {
    auto loaded = dataset.get_batch(std::vector<size_t>(request.indices.begin(), request.indices.end()));
    if constexpr (TensorSample<decltype(loaded)>) {
      return as_batch(loaded);
    } else if constexpr (requires {
                           requires std::same_as<decltype(loaded), std::vector<typename decltype(loaded)::value_type>>;
                         }) {
      return collate(std::move(loaded));
    } else {
      return loaded;
    }
  }
}

template <class Dataset, class Collate>
using BatchOf = decltype(load_batch(std::declval<Dataset&>(), std::declval<Collate&>(), ShareRequest()));

}  // namespace detail
}  // namespace lockstep
