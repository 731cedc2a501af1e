#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep {

/// Where scores have their classes: 1 for [N, classes, ...], as in PyTorch, or -1 for a tagger's [N, ..., classes].
/// Unstated it is 1, but scores that would fit their targets either way are refused, unless they are a transposed view.
using ClassDim = std::optional<int64_t>;

namespace detail {

/// A view of `tensor` with `class_dim` as its dimension 1. `user` names the loss or the metric in an error.
inline at::Tensor with_classes_second(const at::Tensor& tensor, ClassDim class_dim, const std::string& user) {
  if (!class_dim || !tensor.defined() || tensor.dim() < 2) return tensor;
  if (*class_dim == 0 || std::abs(*class_dim) >= tensor.dim())
    fail(user, " cannot have the classes of ", describe(tensor), " along dimension ", *class_dim);
  return tensor.movedim(*class_dim, 1);
}

/// Throws if the classes of `scores` are unstated, and would fit `targets` as their last dimension only, or as well.
inline void require_clear_classes(const at::Tensor& scores, const at::Tensor& targets, ClassDim class_dim,
                                  const std::string& user) {
  if (class_dim || !scores.defined() || !targets.defined() || scores.dim() < 3 || scores.size(-1) == 1) return;
  if (scores.sizes().slice(0, scores.dim() - 1) != targets.sizes()) return;
  if (scores.sizes().slice(2) != targets.sizes().slice(1)) {
    fail(user, " needs scores [N, classes, ...] for targets [N, ...], but got ", describe(scores), " and ",
         describe(targets), ". If the classes are last, set class_dim to -1");
  }
  if (scores.stride(1) == 1) return;  // The program has moved a layer's outputs there.
  fail(user, " cannot tell the classes from the positions in ", describe(scores), " for targets ", describe(targets),
       ". Set class_dim to 1 for [N, classes, ...], or to -1 for [N, ..., classes]");
}

}  // namespace detail
}  // namespace lockstep
