#pragma once

#include <optional>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Memory that an operator has been lent for its result, so that a gradient is computed where it has to end up.
class Loan {
 public:
  /// A contiguous matrix of `rows` over all the memory of `place`, which is dense. Autograd takes it for a new tensor.
  [[nodiscard]] at::Tensor lend(const at::Tensor& place, int64_t rows);

  [[nodiscard]] bool is_made() const { return storage_.has_value(); }

  /// Ends the loan. Any tensor that still uses the memory moves to a copy.
  void recall();

 private:
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;
};

/// Asks the listeners of the parameters that the running step of a backward pass feeds. Undefined if none lends.
at::Tensor borrow_for_product(const at::Tensor& left, const at::Tensor& right);

}  // namespace lockstep::detail
