#pragma once

#include <memory>
#include <string>
#include <vector>

#include <lockstep/core/file.h>
#include <lockstep/core/text.h>

namespace lockstep::detail {

/// A `c10d::Store`, which is kept out of headers because its own are slow to compile. See store.h.
struct Store;

/// How ranks find each other before any back end is up.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  /// Every rank's message, in rank order. Throws after `timeout`.
  virtual std::vector<std::string> all_gather(const std::string& message, Seconds timeout) = 0;
};

/// Connects to the TCPStore at `host` and `port`. Given a `listener` on that port, this process also serves it.
std::shared_ptr<Store> open_store(const std::string& host, int port, Descriptor listener, Seconds timeout);

/// A view of `store` whose keys cannot meet those of views with other prefixes.
std::shared_ptr<Store> with_prefix(const Store& store, const std::string& prefix);

/// The same with a prefix that no earlier attempt has used, for a launcher's store, which outlasts them. Nodes count
/// their restarts differently, so no count will do. A collective.
std::shared_ptr<Store> with_fresh_prefix(const Store& store, int rank, int size, Seconds timeout);

std::unique_ptr<Rendezvous> make_store_rendezvous(std::shared_ptr<Store> store, int rank, int size);

}  // namespace lockstep::detail
