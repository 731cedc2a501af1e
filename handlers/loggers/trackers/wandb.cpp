// Weights & Biases: the run file that `wandb sync` uploads, and the requests that it makes to do so. The field numbers
// are those of wandb_internal.proto.

#include <array>

#include <lockstep/core/log.h>
#include <lockstep/handlers/loggers/formats/names.h>
#include <lockstep/handlers/loggers/formats/protobuf.h>
#include <lockstep/handlers/loggers/formats/record.h>
#include <lockstep/handlers/loggers/formats/times.h>
#include <lockstep/handlers/loggers/formats/wandb_file.h>
#include <lockstep/handlers/loggers/http/address.h>
#include <lockstep/handlers/loggers/http/service.h>
#include <lockstep/handlers/loggers/trackers/built_in.h>

namespace lockstep::detail {
namespace {

/// W&B's own `_step` cannot go back, so it counts rows. This key holds the real step, and is every chart's x axis.
const std::string kStepKey = "global_step";

/// Keys and their values as text, which is JSON but for a bare NaN or Infinity.
using Row = std::map<std::string, std::string>;

std::string row_text(const Row& row) {
  std::string text;
  for (const auto& [key, value] : row)
    text.append(text.empty() ? "{" : ",").append(json_string(key) + ':').append(value);
  return text + '}';
}

std::string value_text(const ScalarPoint& point) {
  return number_text(point.value);
}

std::string value_text(const HistogramPoint& point) {
  return json_text({{"_type", "histogram"}, {"values", point.counts}, {"bins", point.edges}});
}

std::string without(const std::string& text, std::u32string_view refused) {
  return keep_characters(text, [&](char32_t one) { return refused.find(one) == std::u32string_view::npos; }, 128);
}

/// A stop is told by the status with which a shell reports SIGTERM.
int exit_code(RunStatus status) {
  return std::array{0, 1, 143}.at(static_cast<size_t>(status));
}

/// What the two ways share: the run's names, and turning points into rows.
class Wandb : public Tracker {
 public:
  explicit Wandb(Variables settings) : variables(std::move(settings)) {}

  [[nodiscard]] std::string name() const final { return "wandb"; }
  [[nodiscard]] bool has_histograms() const final { return true; }

  void write_scalars(std::span<const ScalarPoint> points) final { write(points); }
  void write_histograms(std::span<const HistogramPoint> points) final { write(points); }

 protected:
  void choose_names(TrackerRun& opened) {
    run = &opened;
    const auto keep = [&](const char* note, const std::string& value) {
      return run->notes.try_emplace(note, value).first->second;
    };
    id = keep("run", without(first_given({variables.get("WANDB_RUN_ID"), run->id}), U":;,#?/'"));
    project = keep("project",
                   without(first_given({run->project, variables.get("WANDB_PROJECT"), kDefaultProject}), U"/\\#?%:"));
    title = first_given({run->name, variables.get("WANDB_NAME"), run->id});
    entity = variables.get("WANDB_ENTITY");
    tags = split(valid_utf8(variables.get("WANDB_TAGS")), ',');
    std::erase(tags, "");
  }

  /// Names that begin with '_' are W&B's own.
  std::string key_of(const char* kind, const std::string& original) {
    const bool is_reserved = original.starts_with('_') || original == kStepKey;
    return claim_name(run->notes, kind, original, is_reserved ? "user/" + original : original);
  }

  /// `latest` has the last value of each key in `rows`, and `new_keys` those that need an x axis.
  virtual void write_rows(const std::vector<Row>& rows, const Row& latest,
                          const std::vector<std::string>& new_keys) = 0;

  Variables variables;
  TrackerRun* run = nullptr;
  std::string id;
  std::string project;
  std::string title;
  std::string entity;
  std::vector<std::string> tags;
  int64_t next_row = 0;

 private:
  template <class Point>
  void write(std::span<const Point> points) {
    std::vector<Row> rows;
    std::map<std::string, std::string> added;
    std::vector<std::string> new_keys;
    int64_t step = 0;
    for (const Point& point : points) {
      if (!keys_.contains(point.name) && !added.contains(point.name))
        new_keys.push_back(added[point.name] = key_of("series", point.name));
      const std::string& key = keys_.contains(point.name) ? keys_[point.name] : added[point.name];
      if (rows.empty() || point.step != step || rows.back().contains(key)) {
        step = point.step;
        rows.push_back({{"_step", std::to_string(next_row + std::ssize(rows))},
                        {"_timestamp", number_text(point.time)},
                        {"_runtime", number_text(std::max(point.time - run->start_time, 0.0))},
                        {kStepKey, std::to_string(step)}});
      }
      rows.back()[key] = value_text(point);
    }
    Row latest;
    for (auto row = rows.rbegin(); row != rows.rend(); ++row) latest.insert(row->begin(), row->end());
    write_rows(rows, latest, new_keys);
    next_row += std::ssize(rows);
    keys_.merge(added);
  }

  std::map<std::string, std::string> keys_;
};

class OfflineWandb final : public Wandb {
 public:
  using Wandb::Wandb;

  std::string open(TrackerRun& opened) override {
    choose_names(opened);
    const std::string root = variables.get("WANDB_DIR");
    const std::filesystem::path folder = (root.empty() ? run->folder : std::filesystem::path(root) / "wandb") /
                                         concat("offline-run-", format_time(run->start_time, "%Y%m%d_%H%M%S-"), id);
    prepare_folder(folder / "files");
    // A resumed run goes on in its file, in place of the exit record, and must then be uploaded again.
    const std::string path = folder / concat("run-", id, ".wandb");
    bool is_new = true;
    file_.emplace(path, [&](std::string_view record) {
      is_new = false;
      if (record.starts_with(Message().text(kHistory, "").bytes().front())) ++next_row;
      return !record.starts_with(Message().text(kExit, "").bytes().substr(0, 2));
    });
    std::filesystem::remove(path + ".synced");
    if (is_new) file_->append({record_of(kRun, description()), record_of(kMetric, Message().text(1, kStepKey))});
    return concat("Logging to W&B offline. To upload the run: wandb sync ", shell_word(folder.string()));
  }

  void write_parameters(const RunParameters& parameters) override {
    Row values;
    for (const auto& [key, value] : parameters) values[key_of("parameter", key)] = json_text(json_of(value));
    file_->append({record_of(kConfig, items(values))});
  }

  void close(RunStatus status) override {
    const auto runtime = static_cast<int64_t>(wall_time() - run->start_time);
    file_->append({record_of(kSummary, items({{"_lockstep_status", json_string(to_string(status))}})),
                   record_of(kExit, Message().integer(1, exit_code(status)).integer(2, runtime))});
  }

 private:
  static constexpr unsigned kHistory = 2, kSummary = 3, kConfig = 5, kMetric = 12, kRun = 17, kExit = 18;

  static std::string record_of(unsigned kind, const Message& content) {
    return Message().message(kind, content).bytes();
  }

  static Message items(const Row& row) {
    Message list;
    for (const auto& [key, value] : row) list.message(1, Message().text(1, key).text(16, value));
    return list;
  }

  [[nodiscard]] Message description() const {
    Message record;
    record.text(1, id).text(2, valid_utf8(entity)).text(3, project).text(8, valid_utf8(title));
    for (const auto& [field, variable] : {std::pair(6, "WANDB_RUN_GROUP"), {7, "WANDB_JOB_TYPE"}, {9, "WANDB_NOTES"}})
      record.text(field, valid_utf8(variables.get(variable)));
    for (const std::string& tag : tags) record.text(10, tag);
    return record.message(17, Message().integer(1, static_cast<int64_t>(run->start_time)));
  }

  void write_rows(const std::vector<Row>& rows, const Row& latest, const std::vector<std::string>& new_keys) override {
    std::vector<std::string> records;
    records.reserve(new_keys.size() + rows.size() + 1);
    for (const std::string& key : new_keys)
      records.push_back(record_of(kMetric, Message().text(1, key).text(4, kStepKey)));
    int64_t number = next_row;
    for (const Row& row : rows)
      records.push_back(record_of(kHistory, items(row).message(2, Message().integer(1, number++))));
    records.push_back(record_of(kSummary, items(latest)));
    file_->append(records);
  }

  std::optional<WandbFile> file_;
};

std::string wandb_address_in(const Variables& variables) {
  return first_given({variables.get("WANDB_BASE_URL"), "https://api.wandb.ai"});
}

std::optional<std::string> contents_if_readable(const std::filesystem::path& path) {
  try {
    return contents_of(path);
  } catch (...) {
    return std::nullopt;
  }
}

std::string trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(" \t\r");
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r") + 1 - first);
}

/// Adds the section "default" of an INI file to `settings`, under the names of the matching variables.
void read_settings(const std::string& text, std::map<std::string, std::string>& settings) {
  bool is_default = false;
  for (const std::string& whole : split(text, '\n')) {
    const std::string line = trimmed(whole);
    if (line.starts_with('[')) is_default = line.starts_with("[default]") || line.starts_with("[DEFAULT]");
    const size_t sign = line.find_first_of("=:");
    if (!is_default || sign == std::string::npos) continue;
    std::string key = trimmed(line.substr(0, sign));
    for (char& letter : key) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
    settings["WANDB_" + key] = trimmed(line.substr(sign + 1));
  }
}

/// The variable, or else what `wandb login` wrote to the netrc file for this server.
std::string api_key_in(const Variables& variables) {
  if (std::string key = variables.get("WANDB_API_KEY"); !key.empty()) return key;
  const AddressParts address = split_address(wandb_address_in(variables));
  const std::string server = address.port.empty() ? address.host : concat(address.host, ':', address.port);
  const std::string path = first_given({variables.get("NETRC"), variables.get("HOME") + "/.netrc"});
  std::istringstream netrc(contents_if_readable(path).value_or(""));
  std::string machine;
  for (std::string word; !server.empty() && netrc >> word;) {
    if (word == "default") machine.clear();
    if (word == "machine") netrc >> machine;
    if (word == "password" && netrc >> word && machine == server) return word;
  }
  return "";
}

bool is_worth_retrying(int status) {
  constexpr std::array kFinal{400, 401, 403, 404, 409, 410, 413, 422, 501};
  return status >= 400 && std::ranges::count(kFinal, status) == 0;
}

constexpr const char* kUpsert =
    "mutation UpsertBucket($name: String, $project: String, $entity: String, $displayName: String, $groupName: String, "
    "$jobType: String, $notes: String, $tags: [String!], $config: JSONString) { upsertBucket(input: {name: $name, "
    "modelName: $project, entityName: $entity, displayName: $displayName, groupName: $groupName, jobType: $jobType, "
    "notes: $notes, tags: $tags, config: $config}) { bucket { name project { name entity { name } } } } }";

constexpr const char* kResumeStatus =
    "query RunResumeStatus($project: String, $entity: String, $name: String!) { model(name: $project, entityName: "
    "$entity) { bucket(name: $name, missingOk: true) { historyLineCount config summaryMetrics } } }";

class OnlineWandb final : public Wandb {
 public:
  OnlineWandb(const Variables& settings, const std::string& api_key)
      : Wandb(settings),
        server_({.tracker = "wandb",
                 .address = wandb_address_in(settings),
                 .address_variable = "WANDB_BASE_URL",
                 .credential_variables = "WANDB_API_KEY",
                 .retries = is_worth_retrying,
                 .tls = {.verify = !settings.flag("WANDB_INSECURE_DISABLE_SSL")}},
                settings) {
    server_.use_password("api", api_key);
  }

  /// The service limits each project's rate of requests.
  [[nodiscard]] Seconds batch_period() const override { return Seconds(10); }

  std::string open(TrackerRun& opened) override {
    const bool may_exist = opened.notes.contains("run") || !variables.get("WANDB_RUN_ID").empty();
    choose_names(opened);
    server_.serve(opened);
    entity = first_given({run->notes["entity"], entity});
    if (may_exist) catch_up();
    Json& own = config_["_wandb"]["value"];
    own.emplace("t", Json::object());  // Without it, the vendor's client would not resume this run.
    own.emplace("m", Json::array());
    add_axis(kStepKey);
    run->notes["entity"] = entity = server_.text_in(upsert(), "/data/upsertBucket/bucket/project/entity/name");
    return concat("Logging to W&B: run ", quote(concat(entity, '/', project, '/', id)), " at ", server_.address());
  }

  void write_parameters(const RunParameters& parameters) override {
    for (const auto& [key, value] : parameters) config_[key_of("parameter", key)]["value"] = json_of(value);
    upsert();
  }

  void keep_alive() override { stream(Json::object()); }

  void close(RunStatus status) override {
    summary_["_lockstep_status"] = json_string(to_string(status));
    stream({{"files", {{"wandb-summary.json", summary_file()}}}});
    stream({{"complete", true}, {"exitcode", exit_code(status)}});
  }

 private:
  HttpReply query(const char* text, Json arguments) {
    arguments.update({{"name", id}, {"project", project}});
    if (!entity.empty()) arguments["entity"] = entity;
    const std::string body = json_text({{"query", text}, {"variables", arguments}});
    HttpReply reply = server_.send("POST", "/graphql", body);
    // A conflict passes, as when several runs create one project.
    for (int tries = 1; reply.status == 409 && tries < 5; ++tries) {
      run->pause_before_retry("the server reports a conflict", Seconds(0));
      reply = server_.send("POST", "/graphql", body);
    }
    if (!reply.ok() || !json_object(reply.body).value("errors", Json()).empty()) server_.refuse(reply);
    return reply;
  }

  /// Reads how far the run has come on the server.
  void catch_up() {
    const Json answer = json_object(query(kResumeStatus, Json::object()).body);
    const Json::json_pointer count("/data/model/bucket/historyLineCount");
    if (answer.contains(count) && answer.at(count).is_number()) next_row = answer.at(count);
    config_ = json_object(text_at(answer, "/data/model/bucket/config"));
    const Json summary = json_object(text_at(answer, "/data/model/bucket/summaryMetrics"));
    for (const auto& [key, value] : summary.items()) summary_[key] = json_text(value);
    summary_.erase("_lockstep_status");
  }

  /// The config lists MetricRecords by their field numbers. An axis is a position in that list, from 1.
  void add_axis(const std::string& key) {
    Json& metrics = config_["_wandb"]["value"]["m"];
    const auto position = [&](const std::string& wanted) {
      return std::ranges::find_if(metrics, [&](const Json& one) { return text_at(one, "/1") == wanted; }) -
             metrics.begin();
    };
    if (position(key) < std::ssize(metrics)) return;
    Json metric{{"1", key}, {"6", Json::array({3})}, {"7", Json::array()}};
    if (key != kStepKey) metric["5"] = position(kStepKey) + 1;
    metrics.push_back(metric);
  }

  HttpReply upsert() {
    Json arguments{{"displayName", title}, {"config", json_text(config_)}};
    if (!tags.empty()) arguments["tags"] = tags;
    for (const auto& [key, variable] :
         {std::pair("groupName", "WANDB_RUN_GROUP"), {"jobType", "WANDB_JOB_TYPE"}, {"notes", "WANDB_NOTES"}}) {
      if (!variables.get(variable).empty()) arguments[key] = variables.get(variable);
    }
    return query(kUpsert, arguments);
  }

  [[nodiscard]] Json summary_file() const { return {{"offset", 0}, {"content", Json::array({row_text(summary_)})}}; }

  void stream(const Json& body) {
    server_.call(
        "POST", concat("/files/", url_encoded(entity), '/', url_encoded(project), '/', url_encoded(id), "/file_stream"),
        body);
  }

  void write_rows(const std::vector<Row>& rows, const Row& latest, const std::vector<std::string>& new_keys) override {
    for (const std::string& key : new_keys) add_axis(key);
    if (!new_keys.empty()) upsert();
    for (const auto& [key, value] : latest) summary_[key] = value;
    Json lines = Json::array();
    for (const Row& row : rows) lines.push_back(row_text(row));
    // The offset makes a request safe to repeat.
    stream({{"files",
             {{"wandb-history.jsonl", {{"offset", next_row}, {"content", lines}}},
              {"wandb-summary.json", summary_file()}}}});
  }

  Service server_;
  Json config_ = Json::object();
  Row summary_;
};

}  // namespace

Variables with_wandb_settings(Variables variables) {
  std::string global = first_given({variables.get("WANDB_CONFIG_DIR"), "~/.config/wandb"}) + "/settings";
  if (global.starts_with("~/")) global.replace(0, 1, variables.get("HOME"));
  std::error_code ignored;
  const std::string local = std::filesystem::exists(".wandb", ignored) ? ".wandb/settings" : "wandb/settings";

  std::map<std::string, std::string> settings;
  std::string unreadable;
  for (const std::string& path : {global, local}) {
    if (!std::filesystem::exists(path, ignored)) continue;
    const std::optional<std::string> text = contents_if_readable(path);
    if (!text) unreadable = path;
    read_settings(text.value_or(""), settings);
  }
  // Older clients wrote "disabled" for `wandb offline`.
  std::string& mode = settings["WANDB_MODE"];
  const std::string& disabled = settings["WANDB_DISABLED"];
  if (mode != "disabled" && (disabled == "true" || disabled == "True")) mode = "offline";
  const bool names_server = !variables.get("WANDB_BASE_URL").empty();
  for (const char* name : {"WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT"})
    variables.set(name, first_given({variables.get(name), settings[name]}));

  if (!unreadable.empty() && !names_server && variables.get("WANDB_MODE") != "disabled") {
    log::warning("W&B logs offline, since ", quote(unreadable),
                 " cannot be read and may name a server. Set WANDB_BASE_URL to log live");
    variables.set("WANDB_MODE", "offline");
  }
  return variables;
}

std::shared_ptr<Tracker> make_wandb(const Variables& variables) {
  const Variables settings = with_wandb_settings(variables);
  const std::string mode = first_given({settings.get("WANDB_MODE"), "online"});
  if (mode == "disabled") return nullptr;
  if (mode != "online" && mode != "run" && mode != "offline" && mode != "dryrun")
    fail("WANDB_MODE, or the mode in W&B's settings file, is ", quote(mode),
         ", but must be online, offline or disabled");
  const std::string api_key = mode == "online" || mode == "run" ? api_key_in(settings) : "";
  if (api_key.empty()) return std::make_shared<OfflineWandb>(settings);
  return std::make_shared<OnlineWandb>(settings, api_key);
}

}  // namespace lockstep::detail
