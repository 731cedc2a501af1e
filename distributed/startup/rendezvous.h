#pragma once

#include <functional>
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

  /// From every rank's message to every rank's reply, both in rank order.
  using Judge = std::function<std::vector<std::string>(const std::vector<std::string>& messages)>;

  /// Returns this rank's reply. Only rank 0 hears the messages and runs `judge`, so that the work is linear in the
  /// ranks. Throws after `timeout`.
  virtual std::string consult(const std::string& message, const Judge& judge, Seconds timeout) = 0;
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
