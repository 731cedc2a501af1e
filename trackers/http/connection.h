#pragma once

// What needs libcurl. curl.cpp has it, and no_curl.cpp says what is missing.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/core/text.h>

namespace lockstep::detail {

struct FormField {
  std::string name;
  std::string contents;
  std::string file_name;  ///< Empty unless it is a file.
};

struct HttpRequest {
  std::string method;
  std::string url;
  std::vector<std::string> headers;
  std::string body;
  std::vector<FormField> form;  ///< In place of a body, as multipart/form-data.
};

struct HttpReply {
  int status = 0;  ///< 0 if no reply came. The body then says why.
  std::string body;
  Seconds retry_after{0};
  bool is_hopeless = false;  ///< No reply came for a reason that will last, such as a certificate that is not trusted.

  [[nodiscard]] bool ok() const { return status >= 200 && status < 300; }
};

struct TlsOptions {
  bool verify = true;
  std::string authorities;  ///< A file or folder of certificates, in place of the system's.
  std::string client_certificate;
};

/// Keeps a connection and its cookies between requests. It follows no redirects, which could carry credentials away.
class HttpConnection {
 public:
  virtual ~HttpConnection() = default;
  virtual HttpReply exchange(const HttpRequest& request, const std::function<bool()>& should_give_up) = 0;
};

/// `tracker` is for the error of a build without libcurl.
std::unique_ptr<HttpConnection> make_http_connection(const std::string& tracker, const TlsOptions& tls);

std::string url_encoded(const std::string& text);
std::string url_decoded(const std::string& text);

}  // namespace lockstep::detail
