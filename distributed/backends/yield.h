#pragma once

namespace lockstep::detail {

/// Offers the thread's core to others, unless another process has lately kept it after such an offer. A busy one keeps
/// it for a whole time slice, while this process's own threads soon give it back. Returns whether it made the offer.
bool yield_own_core();

}  // namespace lockstep::detail
