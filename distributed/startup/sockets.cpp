#include <lockstep/distributed/startup/sockets.h>

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <set>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList resolve(const std::string& host, int port, std::string& reason) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(host.c_str(), concat(port).c_str(), &hints, &found); status != 0) {
    reason = gai_strerror(status);
  }
  return {found, freeaddrinfo};
}

void set_option(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof(value));
}

int to_milliseconds(Seconds duration) {
  return static_cast<int>(std::clamp(duration.count() * 1000, 0.0, 1e9));
}

/// The numeric host and port of a socket's own end.
std::pair<std::string, int> local_name(const Descriptor& socket) {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getsockname(socket.get(), address, &length) != 0 ||
      getnameinfo(address, length, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    fail_with_errno("cannot read a socket's address");
  }
  std::string_view name = host.data();
  if (constexpr std::string_view kMapped = "::ffff:"; name.starts_with(kMapped)) name.remove_prefix(kMapped.size());
  return {std::string(name), static_cast<int>(parse_integer(port.data()).value_or(0))};
}

uint32_t to_bits(const std::string& address) {
  in_addr parsed{};
  inet_pton(AF_INET, address.c_str(), &parsed);
  return ntohl(parsed.s_addr);
}

/// Those of this machine that `host` resolves to.
std::set<std::string> own_addresses(const std::string& host) {
  std::string reason;
  const AddressList addresses = resolve(host, 0, reason);
  std::set<std::string> own;
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    const Descriptor probe(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (bind(probe.get(), address->ai_addr, address->ai_addrlen) == 0) own.insert(local_name(probe).first);
  }
  return own;
}

}  // namespace

bool is_loopback(const std::string& host) {
  return host == "localhost" || host == "::1" || to_bits(host) >> 24U == 127;
}

bool is_own_address(const std::string& host) {
  return !own_addresses(host).empty();
}

std::string listening_address(const std::string& host) {
  if (is_loopback(host)) return host == "localhost" ? kLoopback : host;
  std::set<std::string> own = own_addresses(host);
  const auto is_ipv6 = [](const std::string& address) { return address.find(':') != std::string::npos; };
  if (!std::ranges::all_of(own, is_ipv6)) std::erase_if(own, is_ipv6);
  // Debian gives a machine's own name this address, in place of the one by which others know it.
  return own.size() == 1 && !own.contains("127.0.1.1") ? *own.begin() : kEveryInterface;
}

Descriptor reserve_port(int port, const std::string& address) {
  std::vector<std::string> hosts{address};
  if (address == kEveryInterface) hosts.emplace_back("0.0.0.0");  // For a machine without IPv6.
  std::string reason;
  for (const std::string& host : hosts) {
    const AddressList found = resolve(host, port, reason);
    if (!found) continue;
    Descriptor listener(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    if (found->ai_family == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(listener.get(), found->ai_addr, found->ai_addrlen) == 0) return listener;
    reason = std::generic_category().message(errno);
    if (errno == EADDRINUSE)
      fail("port ", port, " is in use. End the job that holds it, or choose another master port");
  }
  fail("cannot listen on port ", port, ": ", reason);
}

Descriptor listen_on(int port, const std::string& address) {
  Descriptor listener = reserve_port(port, address);
  if (listen(listener.get(), SOMAXCONN) != 0) fail_with_errno("cannot listen on port ", port);
  return listener;
}

Descriptor try_connect(const std::string& host, int port, Seconds patience, std::string& reason) {
  const AddressList addresses = resolve(host, port, reason);
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    Descriptor connection(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    int status = connect(connection.get(), address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (status == EINPROGRESS) {
      pollfd writable{.fd = connection.get(), .events = POLLOUT};
      socklen_t length = sizeof(status);
      status = ETIMEDOUT;
      if (poll(&writable, 1, to_milliseconds(patience)) == 1) {
        getsockopt(connection.get(), SOL_SOCKET, SO_ERROR, &status, &length);
      }
    }
    if (status == 0) {
      set_option(connection, IPPROTO_TCP, TCP_NODELAY, 1);
      return connection;
    }
    reason = std::generic_category().message(status);
  }
  return {};
}

Descriptor accept_from(const Descriptor& listener, Seconds patience) {
  if (!wait_readable({listener.get()}, patience)) return {};
  Descriptor connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!connection && (errno == EMFILE || errno == ENFILE)) {
    fail_with_errno("rank 0 needs a connection to every rank. Raise 'ulimit -n'");
  }
  if (connection) set_option(connection, IPPROTO_TCP, TCP_NODELAY, 1);
  return connection;
}

bool wait_readable(const std::vector<int>& descriptors, Seconds patience) {
  std::vector<pollfd> watched;
  watched.reserve(descriptors.size());
  for (const int descriptor : descriptors) watched.push_back({.fd = descriptor, .events = POLLIN});
  return poll(watched.data(), watched.size(), to_milliseconds(patience)) > 0;
}

int local_port(const Descriptor& socket) {
  return local_name(socket).second;
}

std::string local_address(const Descriptor& socket) {
  return local_name(socket).first;
}

std::vector<Interface> network_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  const auto ipv4 = [](const sockaddr* address) { return reinterpret_cast<const sockaddr_in*>(address)->sin_addr; };

  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    if ((entry->ifa_flags & IFF_UP) == 0 || (entry->ifa_flags & IFF_LOOPBACK) != 0) continue;
    const in_addr address = ipv4(entry->ifa_addr);
    std::array<char, INET_ADDRSTRLEN> text{};
    inet_ntop(AF_INET, &address, text.data(), text.size());
    interfaces.push_back({entry->ifa_name, text.data(), std::popcount(ipv4(entry->ifa_netmask).s_addr)});
  }
  return interfaces;
}

std::vector<std::string> rank_addresses(const std::vector<std::string>& addresses, const std::vector<Interface>& own) {
  std::vector<std::string> ranked = addresses;
  std::erase_if(ranked, [&](const auto& address) { return std::ranges::count(own, address, &Interface::address) > 0; });
  std::ranges::stable_partition(ranked, [&](const std::string& address) {
    return std::ranges::any_of(own, [&](const Interface& interface) {
      return std::countl_zero(to_bits(address) ^ to_bits(interface.address)) >= interface.prefix_length;
    });
  });
  return ranked;
}

void raise_file_limit() {
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 65536));
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

}  // namespace lockstep::detail
