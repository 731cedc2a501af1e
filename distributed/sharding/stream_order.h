#pragma once

#include <lockstep/core/stream.h>

namespace lockstep::detail {

/// Makes the current stream and the one that serves shards wait for each other. A request can be served within any
/// call, whose own ordering may cover neither.
inline void meet_communication_stream(c10::Device device) {
  const OnSideStream there_and_back(device, SideStream::Communication);
}

}  // namespace lockstep::detail
