#include <lockstep/trackers/backends/built_in.h>

#include <cmath>
#include <ranges>

namespace lockstep::detail {
namespace {

using Maker = std::shared_ptr<Tracker> (*)(const Variables&);

const std::map<std::string, Maker>& makers() {
  static const std::map<std::string, Maker> table{{"clearml", make_clearml},   {"csv", make_csv},
                                                  {"jsonl", make_jsonl},       {"mlflow", make_mlflow},
                                                  {"polyaxon", make_polyaxon}, {"tensorboard", make_tensorboard},
                                                  {"visdom", make_visdom},     {"wandb", make_wandb}};
  return table;
}

}  // namespace

std::vector<std::string> tracker_names_in(std::string_view list) {
  std::vector<std::string> names;
  for (std::string name : split(list, ',')) {
    std::erase(name, ' ');
    if (!name.empty() && name != "none" && std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

void check_built_in(const std::string& name) {
  if (makers().contains(name)) return;
  fail("there is no tracker ", quote(name), name == "neptune" ? ", since its service has closed" : "", ". Choose from ",
       join(std::views::keys(makers())), ", or none");
}

std::vector<std::shared_ptr<Tracker>> make_built_in_trackers(std::string_view list,
                                                             const std::map<std::string, std::string>& variables) {
  std::vector<std::shared_ptr<Tracker>> trackers;
  for (const std::string& name : tracker_names_in(list)) {
    check_built_in(name);
    if (auto tracker = makers().at(name)(Variables(variables))) trackers.push_back(std::move(tracker));
  }
  return trackers;
}

bool is_given_a_run(const std::string& tracker, const Variables& variables) {
  static const std::multimap<std::string, std::string> table{{"clearml", "CLEARML_TASK_ID"},
                                                             {"clearml", "TRAINS_TASK_ID"},
                                                             {"mlflow", "MLFLOW_RUN_ID"},
                                                             {"polyaxon", "POLYAXON_RUN_INSTANCE"},
                                                             {"wandb", "WANDB_RUN_ID"}};
  const auto [first, last] = table.equal_range(tracker);
  return std::any_of(first, last, [&](const auto& entry) { return !variables.get(entry.second).empty(); });
}

std::string destination_of(std::string address, const Variables& variables, std::initializer_list<const char*> places) {
  for (const char* name : places) {
    if (!variables.get(name).empty()) address += concat(' ', name, '=', printable(variables.get(name)));
  }
  return address;
}

bool skips_non_finite(const ScalarPoint& point, TrackerRun& run) {
  if (std::isfinite(point.value)) return false;
  run.warn_once(concat("it has no NaN or infinity, so such points of ", quote(point.name), " are left out"));
  return true;
}

}  // namespace lockstep::detail
