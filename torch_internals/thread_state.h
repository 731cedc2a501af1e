#pragma once

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

// What LibTorch keeps for each thread.

namespace lockstep::detail {

/// Whether autograd is running a node of a graph on this thread, such as a custom function's `backward` or a hook.
bool is_in_backward();

/// Tells a backward pass from one that is started within it. Outside any, it is -1.
int backward_pass_id();

/// While it lives, autocast is off for every device. Unlike an `Autocast` scope, it leaves the cached casts alone.
class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autocast_dispatch_keyset};
};

/// While it lives, no observer sees this thread's operators: neither a profiler nor `Surroundings`.
using Unobserved = at::DisableRecordFunctionGuard;

}  // namespace lockstep::detail
