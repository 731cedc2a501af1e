#pragma once

namespace lockstep::detail {

/// While it lives, the thread that made it offers its core to others between LibTorch's operators.
///
/// A collective in the background is a chain of short tasks, on a core that the computation fills. Left to the
/// scheduler, each would wait some milliseconds for its turn. Letting them pre-empt is no better: see gloo.cpp.
class CoreSharing {
 public:
  /// Call it at start-up, before any is made.
  static void prepare();

  CoreSharing();
  CoreSharing(const CoreSharing&) = delete;
  CoreSharing& operator=(const CoreSharing&) = delete;

  /// Any thread may destroy it.
  ~CoreSharing();
};

}  // namespace lockstep::detail
