#pragma once

#include <string>
#include <string_view>

namespace lockstep::detail {

/// "SCHEME://LOGIN@HOST:PORT/PATH". Any part may be empty, and none is checked. libcurl's parser would refuse a login
/// with a plain '@', '#' or '?', and a build without libcurl needs the host to find W&B's key.
struct AddressParts {
  std::string scheme;
  std::string login;
  std::string host;
  std::string port;
  std::string path;  ///< With its first '/'.

  [[nodiscard]] std::string text() const;
};

AddressParts split_address(std::string_view address);

}  // namespace lockstep::detail
