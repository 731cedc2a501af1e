#include <lockstep/trackers/http/service.h>

#include <openssl/evp.h>

#include <algorithm>
#include <thread>

#include <lockstep/core/error.h>
#include <lockstep/trackers/formats/names.h>

namespace lockstep::detail {
namespace {

constexpr size_t kLongestExcerpt = 200;
constexpr Seconds kLongestRetryAfter{600};
constexpr int kMostStumbles = 4;
constexpr Seconds kPauseAfterStumble{0.05};

std::string base64(std::string_view bytes) {
  std::string text(bytes.size() / 3 * 4 + 5, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                              reinterpret_cast<const unsigned char*>(bytes.data()), static_cast<int>(bytes.size())));
  return text;
}

}  // namespace

Service::Service(ServiceOptions options, const Variables& variables) : options_(std::move(options)) {
  options_.tls.authorities = first_given({options_.tls.authorities, variables.get("REQUESTS_CA_BUNDLE"),
                                          variables.get("CURL_CA_BUNDLE"), variables.get("SSL_CERT_FILE")});
  connection_ = make_http_connection(options_.tracker, options_.tls);

  std::string& address = options_.address;
  const AddressParts parts = split_address(address);
  if (!parts.login.empty()) {
    const size_t colon = parts.login.find(':');
    use_password(url_decoded(parts.login.substr(0, colon)),
                 colon == std::string::npos ? "" : url_decoded(parts.login.substr(colon + 1)));
  }
  address = AddressParts{parts.scheme, "", parts.host, parts.port, parts.path}.text();
  while (address.ends_with('/')) address.pop_back();
  // The value is not repeated, since a database's address or a query may hold a password.
  if ((parts.scheme != "http" && parts.scheme != "https") || parts.host.empty() ||
      (!parts.port.empty() && !parse_integer(parts.port)) || address.find_first_of("?# \t\r\n") != std::string::npos) {
    fail("logging to ", options_.tracker, " needs the server's address in ", options_.address_variable,
         ", in the form http://HOST:PORT or https://HOST");
  }
  // An '@' in the path may end a password that has a '/', as in https://user:12/abc@host.
  const size_t at = address.rfind('@');
  shown_address_ = at == std::string::npos ? address : concat(parts.scheme, "://***", address.substr(at));
}

void Service::serve(TrackerRun& run) {
  run_ = &run;
  if (!options_.tls.verify && address().starts_with("https"))
    run.warn_once("the server's certificate is not verified, as the environment asks");
}

void Service::use_password(const std::string& user, const std::string& password) {
  hide(password);
  use_token("Basic", base64(concat(user, ':', password)));
}

void Service::use_token(const std::string& scheme, const std::string& token) {
  check_header_value(token);
  hide(token);
  authorization_ = concat("Authorization: ", scheme, ' ', token);
}

void Service::add_header(const std::string& name, const std::string& value) {
  check_header_value(value);
  headers_.push_back(concat(name, ": ", value));
}

void Service::check_header_value(const std::string& value) const {
  if (printable(value) != value) {
    fail("a setting of ", options_.tracker, " holds a line break or another control character. Check ",
         options_.credential_variables);
  }
}

void Service::hide(const std::string& secret) {
  if (secret.empty()) return;
  const std::string in_json = json_text(secret);
  for (const std::string& form : {secret, in_json.substr(1, in_json.size() - 2), url_encoded(secret)}) {
    if (std::ranges::count(secrets_, form) == 0) secrets_.push_back(form);
  }
}

void Service::keep_to_rate() {
  constexpr int kBurst = 18;  // With a run's last two requests, which do not wait, that makes 20.
  const Seconds now = std::chrono::steady_clock::now().time_since_epoch();
  booked_until_ = std::max(booked_until_, now) + options_.request_interval;
  std::this_thread::sleep_for(booked_until_ - kBurst * options_.request_interval - now);
}

HttpReply Service::send(const std::string& method, const std::string& path, const std::string& body,
                        const std::string& content_type) {
  HttpRequest request{method, options_.address + path, headers_, body};
  if (method != "GET") request.headers.push_back("Content-Type: " + content_type);
  return persist(std::move(request), path);
}

void Service::post_form(const std::string& path, std::vector<FormField> form) {
  require(persist({"POST", options_.address + path, headers_, "", std::move(form)}, path));
}

HttpReply Service::persist(HttpRequest request, const std::string& path) {
  if (!authorization_.empty()) request.headers.push_back(authorization_);
  latest_request_ = concat(request.method, ' ', printable(address() + path));
  for (int stumbles = 0;;) {
    keep_to_rate();
    HttpReply reply = connection_->exchange(request, [&] { return run_->is_out_of_time(); });
    if (reply.is_hopeless) refuse(reply);
    if (options_.stumbles.contains(reply.status) && ++stumbles <= kMostStumbles) {
      std::this_thread::sleep_for(stumbles * kPauseAfterStumble);
      continue;
    }
    if (reply.status != 0 && !options_.retries(reply.status)) return reply;
    run_->pause_before_retry(describe(reply), std::min(reply.retry_after, kLongestRetryAfter));
  }
}

HttpReply Service::call(const std::string& method, const std::string& path, const Json& body) {
  HttpReply reply = send(method, path, json_text(body));
  require(reply);
  return reply;
}

void Service::require(const HttpReply& reply) const {
  if (!reply.ok()) refuse(reply);
}

std::string Service::text_in(const HttpReply& reply, const std::string& pointer) const {
  require(reply);
  std::string text = text_at(json_object(reply.body), pointer);
  if (text.empty()) refuse(reply);
  return text;
}

void Service::refuse(const HttpReply& reply) const {
  throw Error(describe(reply));
}

std::string Service::describe(const HttpReply& reply) const {
  std::string said = reply.body;
  for (const std::string& secret : secrets_) {
    for (size_t at = said.find(secret); at != std::string::npos; at = said.find(secret, at + 3))
      said.replace(at, secret.size(), "***");
  }
  said = first_characters(said, kLongestExcerpt);
  // libcurl and servers repeat the host, port and path.
  if (address() != options_.address)
    said = "details are hidden, since the address may hold a password. Write a / in one as %2F";
  if (reply.status == 0)
    return concat(latest_request_, " failed: ", printable(said), ". Check the server, and ", options_.address_variable);
  const bool is_denied = reply.status == 401 || reply.status == 403;
  return concat(latest_request_, " got HTTP ", reply.status, said.empty() ? "" : ' ' + quote(said), ". Check ",
                is_denied ? "" : options_.address_variable + " and ", options_.credential_variables);
}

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
