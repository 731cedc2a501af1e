#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <vector>

#include <lockstep/engine/data/for_each_tensor.h>

namespace lockstep {

namespace detail {

template <class Value>
bool has_tensor(const Value& value) {
  bool found = false;
  for_each_tensor(const_cast<Value&>(value), [&](const at::Tensor& /*tensor*/) { found = true; });
  return found;
}

template <class Batch>
bool is_packed([[maybe_unused]] const Batch& batch) {
  if constexpr (requires { batch.packing->lengths; }) {
    return static_cast<bool>(batch.packing);
  } else {
    return false;
  }
}

}  // namespace detail

/// How many samples a batch holds, for throughput: its own `sample_count()`, or the rows of its first tensor, or the
/// length of a vector of samples that hold tensors. Other batches count as none.
template <class Batch>
int64_t sample_count(const Batch& batch) {
  if constexpr (requires { batch.sample_count(); }) {
    return batch.sample_count();
  } else if constexpr (std::same_as<Batch, at::Tensor>) {
    return batch.defined() && batch.dim() > 0 ? batch.size(0) : 0;
  } else if constexpr (requires { batch.first; }) {
    if constexpr (requires { batch.second; }) {
      if (!detail::has_tensor(batch.first) && sample_count(batch.first) == 0) return sample_count(batch.second);
    }
    return sample_count(batch.first);
  } else {
    std::optional<int64_t> rows;
    detail::for_each_tensor(const_cast<Batch&>(batch), [&](const at::Tensor& tensor) {
      if (!rows && tensor.dim() > 0) rows = tensor.size(0);
    });
    if constexpr (requires { requires std::same_as<Batch, std::vector<typename Batch::value_type>>; }) {
      if (rows && !std::same_as<typename Batch::value_type, at::Tensor>) return std::ssize(batch);
    }
    return rows.value_or(0);
  }
}

}  // namespace lockstep
