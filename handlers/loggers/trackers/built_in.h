#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/handlers/loggers/tracker.h>
#include <lockstep/handlers/loggers/trackers/variables.h>

namespace lockstep::detail {

inline const std::string kDefaultProject = "lockstep";

// Each checks its settings, but contacts nobody. It returns null if its vendor's variables turn it off.
std::shared_ptr<Tracker> make_clearml(const Variables& variables);
std::shared_ptr<Tracker> make_csv(const Variables& variables);
std::shared_ptr<Tracker> make_jsonl(const Variables& variables);
std::shared_ptr<Tracker> make_mlflow(const Variables& variables);
std::shared_ptr<Tracker> make_neptune(const Variables& variables);
std::shared_ptr<Tracker> make_polyaxon(const Variables& variables);
std::shared_ptr<Tracker> make_tensorboard(const Variables& variables);
std::shared_ptr<Tracker> make_visdom(const Variables& variables);
std::shared_ptr<Tracker> make_wandb(const Variables& variables);

/// The different names in a list with commas.
std::vector<std::string> tracker_names_in(std::string_view list);

/// Throws, listing the built-in trackers, unless `name` is one.
void check_built_in(const std::string& name);

std::vector<std::shared_ptr<Tracker>> make_built_in_trackers(std::string_view list,
                                                             const std::map<std::string, std::string>& variables);

/// For a tracker that has no NaN or infinity: whether `point` has to be left out, which is told once for each name.
bool skips_non_finite(const ScalarPoint& point, TrackerRun& run);

}  // namespace lockstep::detail
