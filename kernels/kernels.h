#pragma once

#include <cstdint>
#include <string>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Replaces some of LibTorch's float32 CPU kernels, for the whole process, with those that are faster on this
/// processor. They differ only in rounding, and leave to LibTorch whatever they do not suit, mistakes included.
/// LOCKSTEP_OPERATORS overrides the choice. Kernels are replaced at most once.
void replace_kernels();

/// Names those that this process has, which an earlier call may have chosen. They decide how results are rounded.
std::string kernels_in_use();

/// `at::cross_entropy_loss` as a mean over the targets that are not `ignored`. For many classes on the CPU it makes one
/// tensor of the logits' size in place of three.
at::Tensor mean_cross_entropy(const at::Tensor& logits, const at::Tensor& targets, int64_t ignored);

/// How many calls on this thread were not left to LibTorch's kernels.
inline thread_local int64_t replaced_calls = 0;

}  // namespace lockstep::detail
