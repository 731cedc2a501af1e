// The offline queue of Neptune's client 1.x. Its hosted service has closed, so there is no live client.

#include <fstream>

#include <lockstep/handlers/loggers/formats/append_file.h>
#include <lockstep/handlers/loggers/formats/escape.h>
#include <lockstep/handlers/loggers/formats/json.h>
#include <lockstep/handlers/loggers/formats/names.h>
#include <lockstep/handlers/loggers/formats/times.h>
#include <lockstep/handlers/loggers/trackers/built_in.h>

namespace lockstep::detail {
namespace {

constexpr size_t kLongestString = 16384;

/// Leaves out empty parts, and moves a name out of the namespaces that the client, the parameters and the status have.
std::string to_path(const std::string& name) {
  std::vector<std::string> parts = split(name, '/');
  std::erase(parts, "");
  if (parts.empty() || parts.front() == "sys" || parts.front() == "parameters" || parts.front() == "lockstep")
    parts.insert(parts.begin(), "user");
  return join(parts, "/");
}

Json assignment(const std::string& path, RunParameter value) {
  // The client's integers have 32 bits.
  if (const auto* integer = std::get_if<int64_t>(&value); integer != nullptr && !std::in_range<int32_t>(*integer))
    value = std::to_string(*integer);
  if (const auto* text = std::get_if<std::string>(&value)) value = first_characters(*text, kLongestString);
  return {{"type", std::array{"AssignBool", "AssignInt", "AssignFloat", "AssignString"}.at(value.index())},
          {"path", split(path, '/')},
          {"value", json_of(value)}};
}

class Neptune final : public Tracker {
 public:
  explicit Neptune(const Variables& variables) : data_folder_(variables.get("NEPTUNE_DATA_DIRECTORY")) {}

  [[nodiscard]] std::string name() const override { return "neptune"; }

  std::string open(TrackerRun& run) override {
    run_ = &run;
    // The client's command insists on this name.
    const std::filesystem::path base = data_folder_.empty() ? run.folder / ".neptune" : data_folder_;
    folder_ = base / "offline" / ("run__" + run.id);
    queue_ = AppendFile::of_lines(folder_ / "data-1.log");
    read_queue();
    if (version_ == 0) write_file(folder_ / "last_ack_version", "0");
    put({assignment("sys/name", first_given({run.name, run.id})), assignment("sys/failed", false),
         assignment("lockstep/status", std::string("running"))});
    return concat("Logging to Neptune's offline queue. To upload the run: neptune sync --offline-only --path ",
                  shell_word(base.string()));
  }

  void write_scalars(std::span<const ScalarPoint> points) override {
    std::map<std::string, Json> series;
    std::map<std::string, int64_t> last_steps = last_steps_;
    for (const ScalarPoint& point : points) {
      if (skips_non_finite(point, *run_)) continue;
      std::string& path = paths_[point.name];
      if (path.empty()) path = claim_path(point.name, to_path(point.name));
      if (last_steps.contains(path) && point.step <= last_steps[path]) {
        run_->warn_once(concat("its steps must rise, so points of ", quote(point.name), " that go back are left out"));
        continue;
      }
      last_steps[path] = point.step;
      series[path].push_back({{"value", point.value}, {"step", point.step}, {"ts", point.time}});
    }
    std::vector<Json> operations;
    operations.reserve(series.size());
    for (auto& [path, values] : series)
      operations.push_back({{"type", "LogFloats"}, {"path", split(path, '/')}, {"values", std::move(values)}});
    put(operations);
    last_steps_ = std::move(last_steps);
  }

  void write_parameters(const RunParameters& parameters) override {
    std::vector<Json> operations;
    for (const auto& [key, value] : parameters)
      operations.push_back(assignment(claim_path(key, "parameters/" + to_path(key)), value));
    put(operations);
  }

  void close(RunStatus status) override {
    put({assignment("sys/failed", status == RunStatus::Failed),
         assignment("lockstep/status", std::string(to_string(status)))});
  }

 private:
  /// A path is a value or a folder of values, never both. Folders are claimed for the empty name, which no value has.
  std::string claim_path(const std::string& original, const std::string& wanted) {
    const std::vector<std::string> parts = split(wanted, '/');
    std::string path;
    for (const std::string& part : parts)
      path = claim_name(run_->notes, "path", &part == &parts.back() ? original : "",
                        path.empty() ? part : concat(path, '/', part));
    return path;
  }

  /// Finds where an earlier process left off.
  void read_queue() {
    std::ifstream file(queue_.path());
    for (std::string line; std::getline(file, line); ++version_) {
      const Json operation = json_object(line).value("obj", Json::object());
      if (text_at(operation, "/type") == "LogFloats")
        last_steps_[join(operation.at("path").get<std::vector<std::string>>(), "/")] =
            operation.at("values").back().at("step");
    }
  }

  void put(const std::vector<Json>& operations) {
    std::string lines;
    int64_t version = version_;
    for (const Json& operation : operations)
      lines += concat(R"({"obj":)", json_text(operation), R"(,"version":)", ++version, R"(,"at":)",
                      json_text(wall_time()), "}\n");
    queue_.append(lines);
    version_ = version;
    write_file(folder_ / "last_put_version", std::to_string(version_));
  }

  std::filesystem::path data_folder_;
  std::filesystem::path folder_;
  TrackerRun* run_ = nullptr;
  AppendFile queue_;
  int64_t version_ = 0;
  std::map<std::string, std::string> paths_;
  std::map<std::string, int64_t> last_steps_;
};

}  // namespace

std::shared_ptr<Tracker> make_neptune(const Variables& variables) {
  if (variables.get("NEPTUNE_MODE") == "debug") return nullptr;
  return std::make_shared<Neptune>(variables);
}

}  // namespace lockstep::detail
