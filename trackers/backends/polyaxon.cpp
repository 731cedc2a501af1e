// Polyaxon. Series live in files, in the offline folder that its client pushes. With a server, they are uploaded too.

#include <cmath>
#include <set>

#include <lockstep/trackers/backends/built_in.h>
#include <lockstep/trackers/formats/append_file.h>
#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/record.h>
#include <lockstep/trackers/formats/times.h>
#include <lockstep/trackers/http/service.h>

namespace lockstep::detail {
namespace {

constexpr size_t kLongestName = 200;
constexpr size_t kLongestSlug = 128;

/// The vendor's rule: slashes become "__", runs of dots, dashes and spaces become '-', and other signs are dropped.
std::string to_event_name(const std::string& name) {
  std::string mapped;
  std::string_view separator;
  for (const char character : name) {
    if (character == '/' || character == '\\') {
      if (std::exchange(separator, "__") != "__") mapped += separator;
    } else if (character == '.' || character == '-' || character == ' ') {
      if (std::exchange(separator, "-") != "-") mapped += separator;
    } else if (is_ascii_word(static_cast<unsigned char>(character))) {
      mapped += character;
      separator = "";
    }
  }
  return mapped.empty() ? "_" : mapped.substr(0, kLongestName);
}

std::string to_slug(const std::string& name) {
  return to_event_name(name).substr(0, kLongestSlug);
}

std::string cell_of(const ScalarPoint& point) {
  if (std::isinf(point.value)) return point.value > 0 ? "inf" : "-inf";
  return std::isnan(point.value) ? "nan" : number_text(point.value);
}

/// The vendor has the counts under "values", and the edges under "counts".
std::string cell_of(const HistogramPoint& point) {
  return json_text({{"values", point.counts}, {"counts", point.edges}});
}

ServiceOptions polyaxon_server_in(const Variables& variables) {
  return {.tracker = "polyaxon",
          .address = variables.get("POLYAXON_HOST"),
          .address_variable = "POLYAXON_HOST",
          .credential_variables = "POLYAXON_AUTH_TOKEN",
          .retries = [](int status) { return status == 408 || status == 429 || (status >= 502 && status <= 504); },
          // A request that finds the server's SQLite locked is rolled back. Its error page gives 405 to all but GET.
          .stumbles = {405, 500},
          .tls = {.verify = variables.flag("POLYAXON_VERIFY_SSL", true),
                  .authorities = variables.get("POLYAXON_SSL_CA_CERT")}};
}

class Polyaxon final : public Tracker {
 public:
  explicit Polyaxon(const Variables& variables)
      : offline_root_(variables.get("POLYAXON_OFFLINE_ROOT")), is_managed_(variables.flag("POLYAXON_IS_MANAGED")) {
    if (variables.get("POLYAXON_HOST").empty() || variables.flag("POLYAXON_IS_OFFLINE")) return;
    server_.emplace(polyaxon_server_in(variables), variables);
    if (const std::string token = variables.get("POLYAXON_AUTH_TOKEN"); !token.empty())
      server_->use_token("Token", token);
    const std::string instance = variables.get("POLYAXON_RUN_INSTANCE");
    if (!instance.empty()) instance_ = split(instance, '.');
    if (!instance.empty() && instance_.size() != 4)
      fail("POLYAXON_RUN_INSTANCE is ", quote(instance), ", but must have the form OWNER.PROJECT.runs.UUID");
  }

  [[nodiscard]] std::string name() const override { return "polyaxon"; }
  [[nodiscard]] bool keeps_later_points() const override { return true; }
  [[nodiscard]] bool has_histograms() const override { return true; }

  [[nodiscard]] std::string destination() const override { return server_ ? server_->address() : ""; }

  std::string open(TrackerRun& run) override {
    run_ = &run;
    choose_project();
    const std::string title = to_slug(first_given({run.name, run.id}));

    // The folder keeps its name even if a server gives the run another id.
    const std::string local_id = slug(run.notes.try_emplace("folder", random_hex(32)).first->second, 32);
    folder_ = (offline_root_.empty() ? run.folder : offline_root_) / "runs" / local_id;
    if (server_) connect(title);
    description_ = json_object(contents_of(folder_ / "run.plx.json"));
    description_.update({{"uuid", first_given({uuid_, local_id})},
                         {"name", title},
                         {"owner", owner_},
                         {"project", project_},
                         {"kind", "job"},
                         {"created_at", precise_time(run.start_time)},
                         {"is_managed", false},
                         {"managed_by", "user"},
                         {"meta_info", {{"has_metrics", true}, {"has_events", true}}}});
    for (const char* part : {"inputs", "outputs"}) description_.emplace(part, Json::object());
    for (const Json& entry : Json::parse(first_given({contents_of(folder_ / "lineages.plx.json"), "[]"}))) {
      lineage_[text_at(entry, "/path")] = entry;
      not_uploaded_.insert(text_at(entry, "/path"));
    }
    save("running");
    if (server_)
      return concat("Logging to Polyaxon: ", server_->address(), "/ui/", owner_, '/', project_, "/runs/", uuid_);
    return concat("Logging to Polyaxon offline. To upload the run: polyaxon ops push --uid ", local_id, " --path ",
                  shell_word(folder_.parent_path().parent_path().string()));
  }

  void write_scalars(std::span<const ScalarPoint> points) override { write("metric", points); }
  void write_histograms(std::span<const HistogramPoint> points) override { write("histogram", points); }

  void write_parameters(const RunParameters& parameters) override {
    for (const auto& [key, value] : parameters)
      description_["inputs"][claim_name(run_->notes, "parameter", key, to_event_name(key))] = json_of(value);
    save("running");
    if (server_) server_->call("PATCH", run_path(), {{"inputs", description_["inputs"]}, {"merge", true}});
  }

  void keep_alive() override {
    save("running");
    if (server_) upload();
  }

  void close(RunStatus status) override {
    const char* outcome = std::array{"succeeded", "failed", "stopped"}.at(static_cast<size_t>(status));
    save(outcome);
    if (!server_) return;
    set_status(outcome);  // First, since time may be short, and the files can be pushed later.
    upload();
  }

 private:
  /// A project is "NAME" or "OWNER/NAME".
  void choose_project() {
    const std::string wanted = instance_.empty() ? run_->project : concat(instance_[0], '/', instance_[1]);
    const size_t slash = wanted.find('/');
    const bool has_owner = slash != std::string::npos;
    owner_ = to_slug(has_owner ? wanted.substr(0, slash) : "default");
    project_ = to_slug(first_given({has_owner ? wanted.substr(slash + 1) : wanted, kDefaultProject}));
  }

  template <class Point>
  void write(const std::string& kind, std::span<const Point> points) {
    std::map<std::string, std::pair<std::string, const Point*>> series;
    for (const Point& point : points) {
      std::string& mapped = event_names_[point.name];
      if (mapped.empty()) mapped = claim_name(run_->notes, "series", point.name, to_event_name(point.name));
      auto& [rows, last] = series[mapped];
      // The vendor's writer also begins each row with the newline.
      rows += '\n' + std::to_string(point.step) + '|' + precise_time(point.time) + '|' + cell_of(point);
      last = &point;
    }
    const size_t known = lineage_.size();
    for (const auto& [mapped, entry] : series) {
      const std::string path = concat("events/", kind, '/', mapped, ".plx");
      AppendFile file(folder_ / path);
      file.append(file.size() == 0 ? concat("step|timestamp|", kind, entry.first) : entry.first);
      not_uploaded_.insert(path);

      Json summary{{"is_event", true}, {"step", {{"last", entry.second->step}}}};
      if constexpr (std::is_same_v<Point, ScalarPoint>) {
        // JSON gets null for NaN and infinity.
        summary["metric"]["last"] = description_["outputs"][mapped] = entry.second->value;
      }
      lineage_[path] = {{"name", mapped}, {"kind", kind}, {"path", path}, {"is_input", false}, {"summary", summary}};
    }
    if (lineage_.size() != known) save("running");
  }

  [[nodiscard]] Json lineage() const {
    Json entries = Json::array();
    for (const auto& [path, entry] : lineage_) entries.push_back(entry);
    return entries;
  }

  void save(const char* status) {
    description_["status"] = status;
    write_file(folder_ / "run.plx.json", json_text(description_));
    write_file(folder_ / "lineages.plx.json", json_text(lineage()));
  }

  [[nodiscard]] std::string runs_path() const { return concat('/', owner_, '/', project_, "/runs"); }
  [[nodiscard]] std::string run_path() const { return concat("/api/v1", runs_path(), '/', uuid_); }

  void connect(const std::string& title) {
    server_->serve(*run_);
    uuid_ = url_encoded(instance_.empty() ? run_->notes["run"] : instance_.back());
    HttpReply reply;
    if (!uuid_.empty()) reply = server_->send("GET", run_path());
    if (uuid_.empty() || (reply.status == 404 && instance_.empty())) {
      const std::string wanted = json_text({{"name", title}, {"is_managed", false}, {"managed_by", "user"}});
      reply = server_->send("POST", "/api/v1" + runs_path(), wanted);
      if (reply.status == 404) {
        // Its failure may only mean that another job was quicker, so the next call is what counts.
        server_->send("POST", concat("/api/v1/", owner_, "/projects/create"), json_text({{"name", project_}}));
        reply = server_->send("POST", "/api/v1" + runs_path(), wanted);
      }
    }
    run_->notes["run"] = uuid_ = url_encoded(server_->text_in(reply, "/uuid"));
    namespace_ = url_encoded(first_given({text_at(json_object(reply.body), "/settings/namespace"), "polyaxon"}));
    set_status("running");
  }

  /// The status of a job that Polyaxon started is its operator's business.
  void set_status(const char* status) {
    if (is_managed_) return;
    server_->call("POST", run_path() + "/statuses",
                  {{"condition", {{"type", status}, {"status", "True"}, {"reason", "Lockstep"}}}, {"force", true}});
  }

  /// The server takes only whole files.
  void upload() {
    if (not_uploaded_.empty()) return;
    for (const std::filesystem::path path : not_uploaded_) {
      const Json place{{"path", path.parent_path().string()}, {"untar", false}, {"overwrite", true}};
      server_->post_form(concat("/streams/v1/", namespace_, runs_path(), '/', uuid_, "/artifact"),
                         {{"json", json_text(place)}, {"upload_file", contents_of(folder_ / path), path.filename()}});
    }
    server_->call("POST", run_path() + "/lineage/artifacts", {{"artifacts", lineage()}});
    server_->call("PATCH", run_path(),
                  {{"outputs", description_["outputs"]}, {"meta_info", description_["meta_info"]}, {"merge", true}});
    not_uploaded_.clear();
  }

  std::filesystem::path offline_root_;
  bool is_managed_;
  std::optional<Service> server_;
  std::vector<std::string> instance_;
  TrackerRun* run_ = nullptr;
  std::filesystem::path folder_;
  std::string owner_;
  std::string project_;
  std::string uuid_;
  std::string namespace_;
  Json description_;
  std::map<std::string, Json> lineage_;  ///< By the path of the series' file.
  std::map<std::string, std::string> event_names_;
  std::set<std::string> not_uploaded_;
};

}  // namespace

std::shared_ptr<Tracker> make_polyaxon(const Variables& variables) {
  if (variables.flag("POLYAXON_NO_OP")) return nullptr;
  return std::make_shared<Polyaxon>(variables);
}

}  // namespace lockstep::detail
