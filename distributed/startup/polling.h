#pragma once

#include <algorithm>
#include <functional>
#include <thread>

#include <lockstep/core/text.h>

namespace lockstep::detail {

/// Returns false after `timeout`. A store's own wait cannot say who is missing.
inline bool poll_until(const std::function<bool()>& condition, Seconds timeout) {
  const auto start = std::chrono::steady_clock::now();
  for (Seconds pause(0.0005); !condition(); pause = std::min(pause * 1.2, Seconds(0.1))) {
    if (std::chrono::steady_clock::now() - start > timeout) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

}  // namespace lockstep::detail
