#pragma once

#include <concepts>
#include <type_traits>
#include <utility>
#include <vector>

#include <lockstep/engine/data/batch.h>

namespace lockstep::detail {

/// A tuple, vector or map of tensors, or a TensorTree.
template <class Value>
concept FieldsOfTensors =
    std::is_class_v<Value> && !std::derived_from<Value, at::Tensor> && std::convertible_to<Value, TensorTree>;

/// What an engine of `Wanted` batches makes of one of the data's. Fields of tensors, and vectors of such samples,
/// become a Batch. Any other is passed on as it is.
template <class Wanted, class Given>
decltype(auto) converted_to(Given&& given) {
  using Plain = std::remove_cvref_t<Given>;
  if constexpr (std::same_as<Wanted, Batch> && FieldsOfTensors<Plain>) {
    return Batch::from_fields(given);
  } else if constexpr (std::same_as<Wanted, Batch> && requires {
                         requires FieldsOfTensors<typename Plain::value_type>;
                         requires std::same_as<Plain, std::vector<typename Plain::value_type>>;
                       }) {
    std::vector<Batch> samples;
    samples.reserve(given.size());
    for (const auto& sample : given) samples.push_back(Batch::from_fields(sample));
    return stack(samples);
  } else {
    static_assert(std::constructible_from<Wanted, Given>,
                  "the data's batches are not of the engine's type. A supervised engine takes a lockstep::Batch, or a "
                  "tuple or map of tensors. For any other, give it a step function that takes that type");
    return std::forward<Given>(given);
  }
}

}  // namespace lockstep::detail
