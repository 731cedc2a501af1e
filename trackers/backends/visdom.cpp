// Visdom's server. A run is an environment there, and each series a window.

#include <openssl/evp.h>

#include <array>
#include <iomanip>

#include <lockstep/trackers/backends/built_in.h>
#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/record.h>
#include <lockstep/trackers/http/service.h>

namespace lockstep::detail {
namespace {

std::string sha256_hex(std::string_view bytes) {
  std::array<unsigned char, 32> digest{};
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_sha256(), nullptr) != 1)
    fail("OpenSSL has no SHA-256");
  std::string text;
  for (const unsigned byte : digest) text += concat(std::hex, std::setw(2), std::setfill('0'), byte);
  return text;
}

ServiceOptions visdom_server_in(const Variables& variables) {
  AddressParts address = split_address(first_given({variables.get("VISDOM_SERVER_URL"), "localhost"}));
  address.scheme = first_given({address.scheme, "http"});
  address.port = first_given({address.port, variables.get("VISDOM_PORT"), address.scheme == "http" ? "8097" : ""});
  return {.tracker = "visdom",
          .address = address.text(),
          .address_variable = "VISDOM_SERVER_URL and VISDOM_PORT",
          .credential_variables = "VISDOM_USERNAME and VISDOM_PASSWORD",
          .retries = [](int status) { return status == 429 || (status >= 502 && status <= 504); }};
}

class Visdom final : public Tracker {
 public:
  explicit Visdom(const Variables& variables)
      : variables_(variables), server_(visdom_server_in(variables), variables) {}

  [[nodiscard]] std::string name() const override { return "visdom"; }
  [[nodiscard]] bool keeps_later_points() const override { return true; }
  [[nodiscard]] bool has_histograms() const override { return true; }

  /// Each series is a request, and an append that is repeated shows twice.
  [[nodiscard]] bool takes_one_series_at_a_time() const override { return true; }

  /// The server copies a whole window to append to it.
  [[nodiscard]] Seconds batch_period() const override { return Seconds(3); }

  [[nodiscard]] std::string destination() const override { return server_.address(); }

  std::string open(TrackerRun& run) override {
    server_.serve(run);
    // The name becomes a file's on the server, and its menu groups names by what precedes the first '_'.
    std::string project = slug(first_given({run.project, kDefaultProject}), 64);
    std::ranges::replace(project, '_', '-');
    const std::string label = concat(project, '_', run.name.empty() ? "" : slug(run.name, 64) + '-', run.id);
    environment_ = run.notes.try_emplace("environment", label).first->second;
    connect();
    return concat("Logging to Visdom: ", server_.address(), "/env/", environment_);
  }

  void write_scalars(std::span<const ScalarPoint> points) override {
    std::map<std::string, Json> traces;
    for (const ScalarPoint& point : points) {
      Json& trace = traces[point.name];
      trace["x"].push_back(point.step);
      trace["y"].push_back(point.value);  // NaN and infinity are written as null, which leaves a gap.
    }
    for (auto& [series, trace] : traces) {
      trace.update({{"type", "scatter"}, {"mode", "lines+markers"}, {"marker", {{"size", 3}}}, {"name", "value"}});
      Json body = window("scalar/" + series, series, trace);
      body.update({{"name", "value"}, {"append", true}});
      draw("/update", body);
    }
  }

  /// A window holds one histogram, so it shows the latest.
  void write_histograms(std::span<const HistogramPoint> points) override {
    std::map<std::string, const HistogramPoint*> latest;
    for (const HistogramPoint& point : points) latest[point.name] = &point;
    for (const auto& [series, point] : latest)
      draw("/events", window("histogram/" + series, concat(series, " at step ", point->step), plotly_bars(*point)));
  }

  void write_parameters(const RunParameters& parameters) override {
    std::string rows;
    for (const auto& [key, value] : parameters)
      rows += concat("<tr><th>", html_escaped(key), "</th><td>", html_escaped(parameter_text(value)), "</td></tr>");
    draw("/events", text_window("parameters", concat("<table>", rows, "</table>")));
  }

  /// The server keeps nothing on disk until it is told to.
  void keep_alive() override { server_.call("POST", "/save", {{"data", Json::array({environment_})}}); }

  void close(RunStatus status) override {
    draw("/events", text_window("status", std::string(to_string(status))));
    keep_alive();
  }

 private:
  [[nodiscard]] Json window(const std::string& id, const std::string& title, const Json& trace) const {
    return {{"eid", environment_},
            {"win", id},
            {"data", Json::array({trace})},
            {"layout", Json::object()},
            {"opts", {{"title", title}}}};
  }

  [[nodiscard]] Json text_window(const std::string& title, const std::string& html) const {
    return window(title, title, {{"type", "text"}, {"content", html}});
  }

  /// Logs in, and makes the environment exist.
  void connect() {
    if (const std::string user = variables_.get("VISDOM_USERNAME"); !user.empty()) {
      const std::string digest = sha256_hex(variables_.get("VISDOM_PASSWORD"));
      server_.hide(digest);
      server_.call("POST", "/", {{"username", user}, {"password", digest}});
    }
    const HttpReply reply = server_.call("POST", "/events", text_window("status", "running"));
    if (reply.body != "status") server_.refuse(reply);
  }

  void draw(const std::string& path, const Json& body) {
    HttpReply reply = server_.send("POST", path, json_text(body));
    if (!reply.ok()) {  // A server that was restarted may have forgotten the login and the environment.
      connect();
      reply = server_.call("POST", path, body);
    }
    if (reply.body != text_at(body, "/win")) server_.refuse(reply);  // Some refusals come as 200, with a sentence.
  }

  Variables variables_;
  Service server_;
  std::string environment_;
};

}  // namespace

std::shared_ptr<Tracker> make_visdom(const Variables& variables) {
  return std::make_shared<Visdom>(variables);
}

}  // namespace lockstep::detail
