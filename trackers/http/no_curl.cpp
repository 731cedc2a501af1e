#include <lockstep/core/error.h>
#include <lockstep/trackers/http/connection.h>

namespace lockstep::detail {
namespace {

[[noreturn]] void refuse(const std::string& what) {
  fail(
      what,
      " needs libcurl, and this Lockstep was built without it. Build it with -DLOCKSTEP_WITH_CURL=ON, or log to files");
}

}  // namespace

std::unique_ptr<HttpConnection> make_http_connection(const std::string& tracker, const TlsOptions& /*tls*/) {
  refuse("logging to a server of " + tracker);
}

std::string url_encoded(const std::string& /*text*/) {
  refuse("logging to a server");
}

std::string url_decoded(const std::string& /*text*/) {
  refuse("logging to a server");
}

}  // namespace lockstep::detail
