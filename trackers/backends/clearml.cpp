// ClearML's API server, and the offline folder that its client imports.

#include <array>

#include <lockstep/trackers/backends/built_in.h>
#include <lockstep/trackers/formats/append_file.h>
#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/record.h>
#include <lockstep/trackers/formats/times.h>
#include <lockstep/trackers/http/service.h>

namespace lockstep::detail {
namespace {

const std::string kSection = "General";

/// The name of a variable that is set, which may still be the one from when ClearML was called Trains.
std::string variable(const Variables& variables, const std::string& suffix) {
  const bool is_old = variables.get("CLEARML_" + suffix).empty() && !variables.get("TRAINS_" + suffix).empty();
  return (is_old ? "TRAINS_" : "CLEARML_") + suffix;
}

std::string setting(const Variables& variables, const std::string& suffix) {
  return variables.get(variable(variables, suffix));
}

/// Projects and tasks need three characters.
std::string padded(std::string name) {
  while (first_characters(name, 2) == name) name += '_';
  return name;
}

/// A name's last part is the series, and the rest the chart's title. A parameter group's series is its number.
std::pair<std::string, std::string> title_and_series(const std::string& name) {
  const size_t slash = name.rfind('/');
  if (slash == std::string::npos || slash == 0 || slash + 1 == name.size()) return {name, name};
  const std::string series = name.substr(slash + 1);
  const bool is_group = series.starts_with("group_") && parse_integer(series.substr(6));
  return {name.substr(0, slash), is_group ? series.substr(6) : series};
}

/// What the two ways share: turning points into events.
class ClearMl : public Tracker {
 public:
  [[nodiscard]] std::string name() const final { return "clearml"; }
  [[nodiscard]] bool has_histograms() const final { return true; }

  void write_scalars(std::span<const ScalarPoint> points) final {
    std::vector<std::string> events;
    for (const ScalarPoint& point : points) {
      if (!skips_non_finite(point, *run))
        events.push_back(event("training_stats_scalar", point, R"("value":)" + number_text(point.value)));
    }
    if (!events.empty()) write_events(events);
  }

  void write_histograms(std::span<const HistogramPoint> points) final {
    std::vector<std::string> events;
    for (const HistogramPoint& point : points) {
      const Json figure{{"data", Json::array({plotly_bars(point)})}, {"layout", {{"title", html_escaped(point.name)}}}};
      events.push_back(event("plot", point, R"("plot_str":)" + json_string(json_text(figure))));
    }
    write_events(events);
  }

  void write_parameters(const RunParameters& parameters) final {
    Json entries = Json::array();
    for (const auto& [key, value] : parameters) {
      entries.push_back({{"section", kSection},
                         {"name", key},
                         {"value", parameter_text(value)},
                         {"type", std::array{"bool", "int", "float", "str"}.at(value.index())}});
    }
    write_hyperparameters(entries);
  }

 protected:
  virtual void write_events(const std::vector<std::string>& events) = 0;
  virtual void write_hyperparameters(const Json& entries) = 0;

  [[nodiscard]] std::string project_name() const { return padded(first_given({run->project, kDefaultProject})); }
  [[nodiscard]] std::string task_name() const { return padded(first_given({run->name, run->id})); }

  TrackerRun* run = nullptr;
  std::string task;

 private:
  template <class Point>
  std::string event(const std::string& type, const Point& point, const std::string& payload) {
    std::string& place = places_[point.name];
    if (place.empty()) {
      const auto [title, series] = title_and_series(point.name);
      place = concat(R"("metric":)", json_string(title), R"(,"variant":)",
                     json_string(claim_name(run->notes, "series of " + title, point.name, series)));
    }
    return R"({"type":")" + type + R"(","task":)" + json_string(task) + ',' + place + R"(,"iter":)" +
           std::to_string(point.step) + R"(,"timestamp":)" + std::to_string(to_milliseconds(point.time)) + ',' +
           payload + '}';
  }

  std::map<std::string, std::string> places_;
};

class OfflineClearMl final : public ClearMl {
 public:
  std::string open(TrackerRun& opened) override {
    run = &opened;
    task = "offline-" + run->id;
    folder_ = run->folder / task;
    events_ = AppendFile::of_lines(folder_ / "metrics.jsonl");
    description_ = json_object(contents_of(folder_ / "task.json"));
    description_.update({{"id", task}, {"name", task_name()}, {"type", "training"}, {"project_name", project_name()}});
    save("running");
    return concat("Logging to ClearML offline. To upload the run: clearml-task --import-offline-session ",
                  shell_word(folder_.string()));
  }

  void close(RunStatus status) override { save(to_string(status)); }

 private:
  void write_events(const std::vector<std::string>& events) override {
    events_.append('[' + join(events, ",") + "]\n");
  }

  void write_hyperparameters(const Json& entries) override {
    for (const Json& entry : entries) description_["hyperparams"][kSection][text_at(entry, "/name")] = entry;
    save("running");
  }

  /// An import always ends as completed, so the status is a tag.
  void save(std::string_view status) {
    description_["tags"] = Json::array({status});
    write_file(folder_ / "task.json", json_text(description_));
  }

  std::filesystem::path folder_;
  AppendFile events_;
  Json description_;
};

/// The vendor's configuration file is not read, but it may name a private server, whose keys must not go elsewhere.
std::string clearml_address_in(const Variables& variables) {
  if (std::string address = setting(variables, "API_HOST"); !address.empty()) return address;
  std::string file = setting(variables, "CONFIG_FILE");
  for (const char* name : {"/clearml.conf", "/trains.conf"}) {
    std::error_code ignored;
    const std::string path = variables.get("HOME") + name;
    if (file.empty() && std::filesystem::exists(path, ignored)) file = path;
  }
  if (!file.empty())
    fail("logging to clearml needs the server's address in CLEARML_API_HOST. Lockstep does not read ", quote(file),
         ", so copy its api_server there");
  return "https://api.clear.ml";
}

ServiceOptions clearml_server_in(const Variables& variables) {
  // This variable is true, false or a path.
  const std::string verify = variable(variables, "API_HOST_VERIFY_CERT");
  const bool is_path = std::filesystem::exists(variables.get(verify));
  return {
      .tracker = "clearml",
      .address = clearml_address_in(variables),
      .address_variable = "CLEARML_API_HOST",
      .credential_variables = "CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY",
      .retries =
          [](int status) { return status == 429 || status == 502 || status == 503 || status == 504 || status == 509; },
      .tls = {.verify = is_path || variables.flag(verify, true), .authorities = is_path ? variables.get(verify) : ""}};
}

std::string exact_pattern(const std::string& text) {
  std::string pattern = "^";
  for (const char character : text) {
    if (std::string_view(R"(\^$.|?*+()[]{})").find(character) != std::string_view::npos) pattern += '\\';
    pattern += character;
  }
  return pattern + '$';
}

class OnlineClearMl final : public ClearMl {
 public:
  explicit OnlineClearMl(const Variables& variables)
      : variables_(variables), server_(clearml_server_in(variables), variables) {}

  [[nodiscard]] std::string destination() const override { return server_.address(); }

  std::string open(TrackerRun& opened) override {
    run = &opened;
    server_.serve(opened);
    log_in();
    const std::string given = setting(variables_, "TASK_ID");
    task = first_given({run->notes["task"], given});
    HttpReply reply;
    if (!task.empty()) reply = send("tasks.started", {{"task", task}, {"force", true}});
    if (task.empty() || (reply.status == 400 && task != given)) {
      const Json wanted{{"name", task_name()}, {"type", "training"}, {"project", find_project()}};
      run->notes["task"] = task = server_.text_in(send("tasks.create", wanted), "/data/id");
      reply = send("tasks.started", {{"task", task}, {"force", true}});
    }
    server_.require(reply);
    return concat("Logging to ClearML: task ", quote(task), " at ", server_.address());
  }

  void keep_alive() override { server_.require(send("tasks.ping", {{"task", task}})); }

  void close(RunStatus status) override {
    const char* action = std::array{"tasks.completed", "tasks.failed", "tasks.stopped"}.at(static_cast<size_t>(status));
    server_.require(send(action, {{"task", task}, {"force", true}, {"status_reason", to_string(status)}}));
  }

 private:
  void log_in() {
    if (const std::string key = setting(variables_, "API_ACCESS_KEY"); !key.empty()) {
      server_.hide(key);
      server_.use_password(key, setting(variables_, "API_SECRET_KEY"));
    } else {
      server_.use_token("Bearer", variables_.get("CLEARML_AUTH_TOKEN"));
    }
    server_.use_token("Bearer", server_.text_in(server_.send("POST", "/v2.23/auth.login", "{}"), "/data/token"));
  }

  HttpReply send_text(const std::string& action, const std::string& body, const std::string& type) {
    HttpReply reply = server_.send("POST", "/v2.23/" + action, body, type);
    if (reply.status != 401) return reply;
    log_in();  // Tokens expire.
    return server_.send("POST", "/v2.23/" + action, body, type);
  }

  HttpReply send(const std::string& action, const Json& body) {
    return send_text(action, json_text(body), "application/json");
  }

  std::string find_project() {
    const Json query{{"name", exact_pattern(project_name())}, {"only_fields", Json::array({"id"})}};
    const HttpReply found = send("projects.get_all", query);
    server_.require(found);
    if (std::string id = text_at(json_object(found.body), "/data/projects/0/id"); !id.empty()) return id;
    const HttpReply created = send("projects.create", {{"name", project_name()}});
    if (created.status != 400) return server_.text_in(created, "/data/id");
    return server_.text_in(send("projects.get_all", query), "/data/projects/0/id");  // Another job was quicker.
  }

  void write_events(const std::vector<std::string>& events) override {
    const HttpReply reply = send_text("events.add_batch", join(events, "\n"), "application/json-lines");
    // A batch that is refused in part still gets 200. Sending the rest again later only overwrites it.
    if (!reply.ok() || json_object(reply.body).value("/data/errors"_json_pointer, 0) != 0) server_.refuse(reply);
  }

  void write_hyperparameters(const Json& entries) override {
    server_.require(send("tasks.edit_hyper_params", {{"task", task}, {"hyperparams", entries}, {"force", true}}));
  }

  Variables variables_;
  Service server_;
};

}  // namespace

std::shared_ptr<Tracker> make_clearml(const Variables& variables) {
  const bool has_credentials =
      !setting(variables, "API_ACCESS_KEY").empty() || !variables.get("CLEARML_AUTH_TOKEN").empty();
  if (!has_credentials || variables.flag(variable(variables, "OFFLINE_MODE")))
    return std::make_shared<OfflineClearMl>();
  return std::make_shared<OnlineClearMl>(variables);
}

}  // namespace lockstep::detail
