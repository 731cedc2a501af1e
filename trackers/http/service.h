#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/trackers/formats/json.h>
#include <lockstep/trackers/http/connection.h>
#include <lockstep/trackers/variables.h>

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

struct ServiceOptions {
  std::string tracker;
  std::string address;

  /// The variables that messages tell the user to check.
  std::string address_variable;
  std::string credential_variables;

  /// The statuses after which the vendor's own client tries again.
  std::function<bool(int status)> retries;

  /// The statuses of a fault that may pass at once, or never. Such a request is repeated only a few times.
  std::set<int> stumbles;

  TlsOptions tls;

  /// For a service that limits the rate of requests: the least mean time between them, after a first burst.
  Seconds request_interval{0};
};

/// A tracker's server. It tries again while the server is away or busy, and keeps credentials out of its errors.
class Service {
 public:
  /// Throws if the address is not one of HTTP or HTTPS.
  Service(ServiceOptions options, const Variables& variables);

  /// Call it before the first request.
  void serve(TrackerRun& run);

  void use_password(const std::string& user, const std::string& password);
  void use_token(const std::string& scheme, const std::string& token);
  void add_header(const std::string& name, const std::string& value);

  /// Keeps `secret` out of messages, even if the server repeats it.
  void hide(const std::string& secret);

  /// Returns the first reply that is not worth another try, and throws if none comes.
  HttpReply send(const std::string& method, const std::string& path, const std::string& body = "",
                 const std::string& content_type = "application/json");

  /// Sends `body`, and throws unless that succeeds.
  HttpReply call(const std::string& method, const std::string& path, const Json& body);
  void post_form(const std::string& path, std::vector<FormField> form);

  /// Throws if the latest reply tells of a failure.
  void require(const HttpReply& reply) const;

  /// The text that the latest reply must have at a JSON pointer.
  [[nodiscard]] std::string text_in(const HttpReply& reply, const std::string& pointer) const;

  /// Throws an error that describes the latest request and its reply.
  [[noreturn]] void refuse(const HttpReply& reply) const;

  /// For messages: without anything that may be a user name or password.
  [[nodiscard]] const std::string& address() const { return shown_address_; }

  /// For a run's last requests, which have little time.
  void lift_rate_limit() { options_.request_interval = booked_until_ = Seconds(0); }

 private:
  HttpReply persist(HttpRequest request, const std::string& path);
  void keep_to_rate();
  void check_header_value(const std::string& value) const;
  [[nodiscard]] std::string describe(const HttpReply& reply) const;

  ServiceOptions options_;
  std::string shown_address_;
  std::unique_ptr<HttpConnection> connection_;
  TrackerRun* run_ = nullptr;
  std::string authorization_;
  std::vector<std::string> headers_;
  std::vector<std::string> secrets_;
  std::string latest_request_;
  Seconds booked_until_{0};  ///< On the steady clock, by the requests so far.
};

}  // namespace lockstep::detail
