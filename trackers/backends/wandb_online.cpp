// The requests that W&B's own client makes to upload a run.

#include <array>

#include <lockstep/trackers/backends/wandb.h>
#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/record.h>
#include <lockstep/trackers/http/service.h>

namespace lockstep::detail {
namespace {

bool is_worth_retrying(int status) {
  constexpr std::array kFinal{400, 401, 403, 404, 409, 410, 413, 422, 501};
  return status >= 400 && std::ranges::count(kFinal, status) == 0;
}

constexpr const char* kUpsert =
    "mutation UpsertBucket($name: String, $project: String, $entity: String, $displayName: String, $groupName: String, "
    "$jobType: String, $notes: String, $tags: [String!], $config: JSONString, $sweep: String) { upsertBucket(input: "
    "{name: $name, "
    "modelName: $project, entityName: $entity, displayName: $displayName, groupName: $groupName, jobType: $jobType, "
    "notes: $notes, tags: $tags, config: $config, sweep: $sweep}) { bucket { name project { name entity { name } } } } "
    "}";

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
                 .tls = {.verify = !settings.flag("WANDB_INSECURE_DISABLE_SSL")},
                 .request_interval = Seconds(0.4)},
                settings) {
    server_.use_password("api", api_key);
  }

  /// The service limits each project's rate of requests.
  [[nodiscard]] Seconds batch_period() const override { return Seconds(10); }

  [[nodiscard]] std::string destination() const override {
    return destination_of(server_.address(), variables, {"WANDB_ENTITY", "WANDB_PROJECT"});
  }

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
    server_.lift_rate_limit();
    summary_["_lockstep_status"] = json_string(to_string(status));
    stream({{"files", {{"wandb-summary.json", summary_file()}}}});
    stream({{"complete", true}, {"exitcode", exit_code(status)}});
  }

 private:
  static std::string row_text(const Row& row) {
    std::string text;
    for (const auto& [key, value] : row)
      text.append(text.empty() ? "{" : ",").append(json_string(key) + ':').append(value);
    return text + '}';
  }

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
    for (const auto& [key, variable] : {std::pair("groupName", "WANDB_RUN_GROUP"),
                                        {"jobType", "WANDB_JOB_TYPE"},
                                        {"notes", "WANDB_NOTES"},
                                        {"sweep", "WANDB_SWEEP_ID"}}) {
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

std::shared_ptr<Tracker> make_online_wandb(const Variables& settings, const std::string& api_key) {
  return std::make_shared<OnlineWandb>(settings, api_key);
}

}  // namespace lockstep::detail
