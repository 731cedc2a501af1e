#pragma once

#include <c10/core/DispatchKey.h>

namespace lockstep::detail {

/// LibTorch keeps it for tensors that a library fills in later, and has no use for it itself. It comes before autocast
/// and autograd, and views inherit it.
inline constexpr c10::DispatchKey kDeferredKey = c10::DispatchKey::DeferredInit;

/// That key, once its fallback has been registered.
c10::DispatchKey deferred_key();

}  // namespace lockstep::detail
