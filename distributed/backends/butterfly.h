#pragma once

#include <c10/util/FunctionRef.h>

#include <lockstep/distributed/backends/network.h>

namespace lockstep::detail {

/// Combines the value of some consecutive ranks with that of the next ones, into the first.
using Merge = c10::function_ref<void(std::byte* lower, const std::byte* higher)>;

/// Merges the small `value` of all `peers` by recursive doubling, in a number of messages that is logarithmic in them.
/// All get the same bits, on every back end. Unlike a back end's own collective, it can wait for a rank that is late.
void merge_over(const Peers& peers, const Buffer& value, Merge merge);

}  // namespace lockstep::detail
