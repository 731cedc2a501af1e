#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include <lockstep/core/text.h>

namespace lockstep::detail {

/// Makes items `first` up to `end` on worker threads, a bounded number ahead, and hands them out in order.
class Prefetcher {
 public:
  /// Called on several threads at once. It must own what it uses, since a stuck worker can outlive the Prefetcher.
  using Make = std::function<std::shared_ptr<void>(int64_t number)>;

  struct Limits {
    int workers;  ///< With none, `next` makes each item itself.
    int ahead;    ///< How many items may be finished or under way.
    Seconds timeout;
  };

  Prefetcher(Make make, int64_t first, int64_t end, Limits limits);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  /// Joins the workers, once they finish the items under way. Those stuck past the timeout are left behind.
  ~Prefetcher();

  /// The next item, or null after the last. Rethrows what making that item threw.
  std::shared_ptr<void> next();

 private:
  struct Shared;

  void stop();

  std::shared_ptr<Shared> shared_;
  std::vector<std::thread> workers_;
  bool timed_out_ = false;
};

}  // namespace lockstep::detail
