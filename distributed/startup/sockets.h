#pragma once

#include <string>
#include <vector>

#include <lockstep/core/file.h>
#include <lockstep/core/text.h>

namespace lockstep::detail {

inline constexpr const char* kLoopback = "127.0.0.1";
inline constexpr const char* kEveryInterface = "::";

/// Whether `host` names loopback by its spelling. A host name that merely resolves to it does not count.
bool is_loopback(const std::string& host);

/// Whether `host` resolves to an address of this machine.
bool is_own_address(const std::string& host);

/// Where to listen for those who call this machine `host`. It is every interface only if that does not stand for one
/// address of this machine.
std::string listening_address(const std::string& host);

/// A TCP socket bound to a port of a numeric address. Port 0 picks a free one. The kernel gives that port to no one
/// else, but any process can still ask to listen on it.
Descriptor reserve_port(int port, const std::string& address);

/// The same, listening.
Descriptor listen_on(int port, const std::string& address);

/// Tries each address of `host` once. On failure the descriptor is empty and `reason` says why.
Descriptor try_connect(const std::string& host, int port, Seconds patience, std::string& reason);

/// The next connection to `listener`, or an empty descriptor if none comes in time.
Descriptor accept_from(const Descriptor& listener, Seconds patience);

/// Waits until any of `descriptors` can be read, or `patience` has passed.
bool wait_readable(const std::vector<int>& descriptors, Seconds patience);

int local_port(const Descriptor& socket);
std::string local_address(const Descriptor& socket);

struct Interface {
  std::string name;
  std::string address;
  int prefix_length;
};

/// This machine's IPv4 interfaces that are up, apart from loopback.
std::vector<Interface> network_interfaces();

/// Orders another machine's addresses by how likely they are to reach it from one with `own` interfaces: those on a
/// shared subnet first, and none that both machines have (as they do Docker's bridge).
std::vector<std::string> rank_addresses(const std::vector<std::string>& addresses, const std::vector<Interface>& own);

/// Lets a rank hold a connection to each of hundreds of others.
void raise_file_limit();

}  // namespace lockstep::detail
