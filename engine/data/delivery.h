#pragma once

#include <exception>
#include <memory>
#include <optional>

#include <lockstep/core/stream.h>
#include <lockstep/engine/data/for_each_tensor.h>
#include <lockstep/engine/data/prefetcher.h>
#include <lockstep/engine/data/upload.h>

namespace lockstep::detail {

/// Hands out the batches of one pass on the rank's device. For a GPU, each is pinned by the thread that loads it, and
/// copied on the upload stream, beside the computation.
class Delivery {
 public:
  struct Route {
    at::Device device;
    std::function<void(void* batch, const TensorVisitor& visit)> for_each_tensor;

    /// Whether the next batch may be loaded, and its upload started, before the present one is handed out.
    bool looks_ahead;

    /// Changes a batch once it is on the device. May be empty.
    std::function<void(void* batch)> on_device;
  };

  Delivery(Prefetcher::Make load, int64_t first, int64_t end, Prefetcher::Limits limits, const Route& route);

  /// The next batch, for use on the current stream, or null after the last. Rethrows what loading that batch threw.
  std::shared_ptr<void> next();

 private:
  struct Upload {
    std::shared_ptr<void> batch;
    StreamEvent arrived;
    std::exception_ptr error;
  };

  Upload start_upload();

  Route route_;
  Prefetcher loaded_;
  std::optional<Upload> ahead_;
};

}  // namespace lockstep::detail
