#pragma once

#include <c10/util/Logging.h>

namespace lockstep::detail {

/// While it lives, LibTorch's log has no warnings on any thread, unless TORCH_CPP_LOG_LEVEL asks for more than those.
class NoLoggedWarnings {
 public:
  NoLoggedWarnings() {
    if (level_ == kWarnings) FLAGS_caffe2_log_level = kErrors;
  }
  NoLoggedWarnings(const NoLoggedWarnings&) = delete;
  NoLoggedWarnings& operator=(const NoLoggedWarnings&) = delete;
  ~NoLoggedWarnings() { FLAGS_caffe2_log_level = level_; }

 private:
  static constexpr int kWarnings = 1;
  static constexpr int kErrors = 2;

  int level_ = FLAGS_caffe2_log_level;
};

}  // namespace lockstep::detail
