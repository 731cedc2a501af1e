// MLflow's REST interface.

#include <array>

#include <lockstep/trackers/backends/built_in.h>
#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/record.h>
#include <lockstep/trackers/formats/times.h>
#include <lockstep/trackers/http/service.h>

namespace lockstep::detail {
namespace {

constexpr size_t kLongestKey = 240;  // 250, less room for a suffix.
constexpr size_t kLongestValue = 6000;
constexpr size_t kMostMetrics = 1000;
constexpr size_t kMostParameters = 100;

const std::string kApi = "/api/2.0/mlflow/";

/// The server takes the letters of all scripts. These ranges hold nothing else: Latin, Greek, Cyrillic, kana, the CJK
/// ideographs and Hangul.
bool is_allowed(char32_t character) {
  constexpr std::array<std::pair<char32_t, char32_t>, 11> kLetters{{{0xC0, 0xD6},
                                                                    {0xD8, 0xF6},
                                                                    {0xF8, 0x24F},
                                                                    {0x391, 0x3A1},
                                                                    {0x3A3, 0x3F5},
                                                                    {0x400, 0x481},
                                                                    {0x3041, 0x3096},
                                                                    {0x30A1, 0x30FA},
                                                                    {0x30FC, 0x30FF},
                                                                    {0x4E00, 0x9FEF},
                                                                    {0xAC00, 0xD7A3}}};
  return is_ascii_word(character) || character == ' ' || character == '-' || character == '.' ||
         std::ranges::any_of(kLetters,
                             [&](auto range) { return character >= range.first && character <= range.second; });
}

std::string to_key(std::string name) {
  std::ranges::replace(name, '/', ' ');
  std::string key = keep_characters(name, is_allowed, kLongestKey);
  if (key == "." || key.starts_with("..")) key.front() = '_';  // The server checks a key as if it were a path.
  return key;
}

ServiceOptions mlflow_server_in(const Variables& variables) {
  return {.tracker = "mlflow",
          .address = variables.get("MLFLOW_TRACKING_URI"),
          .address_variable = "MLFLOW_TRACKING_URI",
          .credential_variables = "MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and _PASSWORD",
          .retries =
              [](int status) {
                return status == 408 || status == 429 || (status >= 500 && status <= 504 && status != 501);
              },
          .tls = {.verify = !variables.flag("MLFLOW_TRACKING_INSECURE_TLS"),
                  .authorities = variables.get("MLFLOW_TRACKING_SERVER_CERT_PATH"),
                  .client_certificate = variables.get("MLFLOW_TRACKING_CLIENT_CERT_PATH")}};
}

class Mlflow final : public Tracker {
 public:
  explicit Mlflow(const Variables& variables) : variables_(variables), server_(mlflow_server_in(variables), variables) {
    const std::string user = variables.get("MLFLOW_TRACKING_USERNAME");
    const std::string password = variables.get("MLFLOW_TRACKING_PASSWORD");
    if (const std::string token = variables.get("MLFLOW_TRACKING_TOKEN"); !token.empty())
      server_.use_token("Bearer", token);
    if (!user.empty() && !password.empty()) server_.use_password(user, password);
    if (const std::string workspace = variables.get("MLFLOW_WORKSPACE"); !workspace.empty())
      server_.add_header("X-MLFLOW-WORKSPACE", workspace);
  }

  [[nodiscard]] std::string name() const override { return "mlflow"; }
  [[nodiscard]] bool keeps_later_points() const override { return true; }

  [[nodiscard]] std::string destination() const override {
    return destination_of(server_.address(), variables_,
                          {"MLFLOW_WORKSPACE", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"});
  }

  std::string open(TrackerRun& run) override {
    run_ = &run;
    server_.serve(run);
    const std::string given = variables_.get("MLFLOW_RUN_ID");
    id_ = first_given({run.notes["run"], given});
    HttpReply reply;
    if (!id_.empty()) reply = post("runs/update", {{"run_id", id_}, {"status", "RUNNING"}});
    std::string info = "/run_info";
    if (id_.empty() || (reply.status == 404 && id_ != given)) {
      reply = post("runs/create", {{"experiment_id", find_experiment()},
                                   {"run_name", first_given({run.name, run.id})},
                                   {"start_time", to_milliseconds(run.start_time)}});
      info = "/run/info";
    }
    run.notes["run"] = id_ = server_.text_in(reply, info + "/run_id");
    return concat("Logging to MLflow: ", server_.address(), "/#/experiments/",
                  url_encoded(server_.text_in(reply, info + "/experiment_id")), "/runs/", url_encoded(id_));
  }

  void write_scalars(std::span<const ScalarPoint> points) override {
    for (size_t first = 0; first < points.size(); first += kMostMetrics) {
      std::string metrics;
      for (const auto& [series, step, time, value] :
           points.subspan(first, std::min(kMostMetrics, points.size() - first))) {
        metrics += (metrics.empty() ? R"({"key":)" : R"(,{"key":)") + quoted_key(series) + R"(,"value":)" +
                   json_number(value) + R"(,"timestamp":)" + std::to_string(to_milliseconds(time)) + R"(,"step":)" +
                   std::to_string(step) + '}';
      }
      server_.require(server_.send("POST", kApi + "runs/log-batch",
                                   concat(R"({"run_id":)", json_string(id_), R"(,"metrics":[)", metrics, "]}")));
    }
  }

  void write_parameters(const RunParameters& parameters) override {
    Json batch = Json::array();
    for (const auto& [key, value] : parameters) {
      batch.push_back({{"key", claim_name(run_->notes, "parameter", key, to_key(key))},
                       {"value", first_characters(parameter_text(value), kLongestValue)}});
      if (batch.size() == kMostParameters) send_parameters(std::exchange(batch, Json::array()));
    }
    if (!batch.empty()) send_parameters(batch);
  }

  void close(RunStatus status) override {
    server_.require(
        post("runs/update", {{"run_id", id_},
                             {"status", std::array{"FINISHED", "FAILED", "KILLED"}.at(static_cast<size_t>(status))},
                             {"end_time", to_milliseconds(wall_time())}}));
  }

 private:
  HttpReply post(const std::string& action, const Json& body) {
    return server_.send("POST", kApi + action, json_text(body));
  }

  static void explain_refused_name(const HttpReply& reply, const std::string& title) {
    if (reply.status != 400 || title.starts_with('/') || reply.body.find("absolute path") == std::string::npos) return;
    fail("the server, as Databricks does, needs an experiment named by a path, and not ", quote(title),
         ". Set the Logger's project, or else MLFLOW_EXPERIMENT_NAME, to one such as /Users/NAME/EXPERIMENT");
  }

  std::string find_experiment() {
    if (std::string id = variables_.get("MLFLOW_EXPERIMENT_ID"); !id.empty() && run_->project.empty()) return id;
    const std::string title = first_given({run_->project, variables_.get("MLFLOW_EXPERIMENT_NAME"), kDefaultProject});
    const std::string lookup = kApi + "experiments/get-by-name?experiment_name=" + url_encoded(title);
    HttpReply found = server_.send("GET", lookup);
    explain_refused_name(found, title);
    if (found.status == 404) {
      const HttpReply created = post("experiments/create", {{"name", title}});
      explain_refused_name(created, title);
      if (text_at(json_object(created.body), "/error_code") != "RESOURCE_ALREADY_EXISTS")
        return server_.text_in(created, "/experiment_id");
      found = server_.send("GET", lookup);  // Another job was quicker.
    }
    return server_.text_in(found, "/experiment/experiment_id");
  }

  const std::string& quoted_key(const std::string& series) {
    std::string& key = quoted_keys_[series];
    if (key.empty()) key = json_string(claim_name(run_->notes, "series", series, to_key(series)));
    return key;
  }

  /// A parameter cannot change there, so a new value, as a resumed run may have, becomes a tag.
  void send_parameters(const Json& batch) {
    HttpReply reply = post("runs/log-batch", {{"run_id", id_}, {"params", batch}});
    if (reply.status == 400 && batch.size() > 1) {
      for (const Json& one : batch) send_parameters(Json::array({one}));
      return;
    }
    if (reply.status == 400) reply = post("runs/log-batch", {{"run_id", id_}, {"tags", batch}});
    server_.require(reply);
  }

  Variables variables_;
  Service server_;
  TrackerRun* run_ = nullptr;
  std::string id_;
  std::map<std::string, std::string> quoted_keys_;
};

}  // namespace

std::shared_ptr<Tracker> make_mlflow(const Variables& variables) {
  return std::make_shared<Mlflow>(variables);
}

}  // namespace lockstep::detail
