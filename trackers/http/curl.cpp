#include <curl/curl.h>

#include <array>
#include <filesystem>

#include <lockstep/core/error.h>
#include <lockstep/core/version.h>
#include <lockstep/trackers/http/connection.h>

namespace lockstep::detail {
namespace {

constexpr long kSecondsToConnect = 10;
constexpr long kSecondsOfSilence = 60;
constexpr int kMillisecondsBetweenChecks = 50;
constexpr size_t kLongestReply = size_t{16} << 20U;

template <auto Free>
struct Freeing {
  template <class Handle>
  void operator()(Handle* handle) const {
    Free(handle);
  }
};

using CurlText = std::unique_ptr<char, Freeing<curl_free>>;

size_t collect(char* bytes, size_t /*one*/, size_t count, void* destination) {
  auto& body = *static_cast<std::string*>(destination);
  if (body.size() + count > kLongestReply) return 0;
  body.append(bytes, count);
  return count;
}

bool is_hopeless(CURLcode code) {
  return code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE || code == CURLE_SSL_CERTPROBLEM ||
         code == CURLE_URL_MALFORMAT || code == CURLE_UNSUPPORTED_PROTOCOL || code == CURLE_WRITE_ERROR;
}

/// The system's certificates, for a libcurl that was built for another system, as the wheel's was. Otherwise empty.
std::string system_authorities() {
  std::error_code ignored;
  const char* const built_in = curl_version_info(CURLVERSION_NOW)->cainfo;
  if (built_in == nullptr || std::filesystem::exists(built_in, ignored)) return {};
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (std::filesystem::exists(file, ignored)) return file;
  }
  return {};
}

class CurlConnection final : public HttpConnection {
 public:
  explicit CurlConnection(const TlsOptions& tls) {
    static const CURLcode initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
    multi_.reset(curl_multi_init());
    easy_.reset(curl_easy_init());
    if (initialised != CURLE_OK || !multi_ || !easy_) fail("libcurl did not start");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, kSecondsToConnect);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, kSecondsOfSilence);
    set(CURLOPT_USERAGENT, concat("lockstep/", version()).c_str());
    set(CURLOPT_COOKIEFILE, "");
    set(CURLOPT_ERRORBUFFER, error_.data());
    set(CURLOPT_WRITEFUNCTION, &collect);
    set(CURLOPT_SSL_VERIFYPEER, tls.verify ? 1L : 0L);
    set(CURLOPT_SSL_VERIFYHOST, tls.verify ? 2L : 0L);
    const std::string authorities = tls.authorities.empty() ? system_authorities() : std::string(tls.authorities);
    if (!authorities.empty())
      set(std::filesystem::is_directory(authorities) ? CURLOPT_CAPATH : CURLOPT_CAINFO, authorities.c_str());
    if (!tls.client_certificate.empty()) set(CURLOPT_SSLCERT, tls.client_certificate.c_str());
  }

  HttpReply exchange(const HttpRequest& request, const std::function<bool()>& should_give_up) override {
    HttpReply reply;
    // An empty Expect saves a round trip before each large body.
    const std::unique_ptr<curl_slist, Freeing<curl_slist_free_all>> headers(curl_slist_append(nullptr, "Expect:"));
    for (const std::string& header : request.headers) curl_slist_append(headers.get(), header.c_str());
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_HTTPHEADER, headers.get());
    set(CURLOPT_WRITEDATA, &reply.body);
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    set(CURLOPT_POSTFIELDS, request.body.data());
    const std::unique_ptr<curl_mime, Freeing<curl_mime_free>> form(curl_mime_init(easy_.get()));
    for (const FormField& field : request.form) {
      curl_mimepart* const part = curl_mime_addpart(form.get());
      curl_mime_name(part, field.name.c_str());
      curl_mime_data(part, field.contents.data(), field.contents.size());
      if (!field.file_name.empty()) curl_mime_filename(part, field.file_name.c_str());
    }
    if (!request.form.empty()) set(CURLOPT_MIMEPOST, form.get());
    if (request.method == "GET") set(CURLOPT_HTTPGET, 1L);
    set(CURLOPT_CUSTOMREQUEST, request.method.c_str());

    error_.front() = '\0';
    if (const CURLcode code = transfer(should_give_up); code != CURLE_OK) {
      const char* reason = error_.front() != '\0' ? error_.data() : curl_easy_strerror(code);
      return {.body = code == CURLE_ABORTED_BY_CALLBACK ? "no answer came in time" : reason,
              .is_hopeless = is_hopeless(code)};
    }
    long status = 0;
    curl_off_t retry_after = 0;
    curl_easy_getinfo(easy_.get(), CURLINFO_RESPONSE_CODE, &status);
    curl_easy_getinfo(easy_.get(), CURLINFO_RETRY_AFTER, &retry_after);
    reply.status = static_cast<int>(status);
    reply.retry_after = Seconds(retry_after);
    return reply;
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    if (const CURLcode code = curl_easy_setopt(easy_.get(), option, value); code != CURLE_OK)
      fail("libcurl refused its option ", static_cast<int>(option), ": ", curl_easy_strerror(code));
  }

  /// Unlike `curl_easy_perform`, this can give up promptly.
  CURLcode transfer(const std::function<bool()>& should_give_up) {
    CURLcode result = CURLE_ABORTED_BY_CALLBACK;
    curl_multi_add_handle(multi_.get(), easy_.get());
    for (int running = 0; !should_give_up() && curl_multi_perform(multi_.get(), &running) == CURLM_OK;) {
      int queued = 0;
      if (const CURLMsg* done = curl_multi_info_read(multi_.get(), &queued)) {
        result = done->data.result;
        break;
      }
      curl_multi_poll(multi_.get(), nullptr, 0, kMillisecondsBetweenChecks, nullptr);
    }
    curl_multi_remove_handle(multi_.get(), easy_.get());
    return result;
  }

  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<CURLM, Freeing<curl_multi_cleanup>> multi_;
  std::unique_ptr<CURL, Freeing<curl_easy_cleanup>> easy_;
};

}  // namespace

std::unique_ptr<HttpConnection> make_http_connection(const std::string& /*tracker*/, const TlsOptions& tls) {
  return std::make_unique<CurlConnection>(tls);
}

std::string url_encoded(const std::string& text) {
  const CurlText encoded(curl_easy_escape(nullptr, text.c_str(), static_cast<int>(text.size())));
  if (!encoded) fail("libcurl cannot put ", text.size(), " bytes into an address");
  return encoded.get();
}

std::string url_decoded(const std::string& text) {
  return CurlText(curl_easy_unescape(nullptr, text.c_str(), 0, nullptr)).get();
}

}  // namespace lockstep::detail
