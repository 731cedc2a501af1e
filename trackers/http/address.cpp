#include <lockstep/trackers/http/address.h>

namespace lockstep::detail {

std::string AddressParts::text() const {
  return scheme + "://" + (login.empty() ? "" : login + '@') + host + (port.empty() ? "" : ':' + port) + path;
}

AddressParts split_address(std::string_view address) {
  constexpr size_t kNowhere = std::string_view::npos;
  AddressParts parts;
  if (const size_t end = address.find("://"); end != kNowhere) {
    parts.scheme = address.substr(0, end);
    address.remove_prefix(end + 3);
  }
  if (const size_t slash = address.find('/'); slash != kNowhere) {
    parts.path = address.substr(slash);
    address = address.substr(0, slash);
  }
  if (const size_t at = address.rfind('@'); at != kNowhere) {
    parts.login = address.substr(0, at);
    address.remove_prefix(at + 1);
  }
  // The colons of an IPv6 address are within brackets.
  if (const size_t colon = address.find_last_of(":]"); colon != kNowhere && address[colon] == ':') {
    parts.port = address.substr(colon + 1);
    address = address.substr(0, colon);
  }
  parts.host = address;
  return parts;
}

}  // namespace lockstep::detail
