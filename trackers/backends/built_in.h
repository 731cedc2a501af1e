#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/trackers/tracker.h>
#include <lockstep/trackers/variables.h>

namespace lockstep::detail {

inline const std::string kDefaultProject = "lockstep";

// Each checks its settings, but contacts nobody. It returns null if its vendor's variables turn it off.
std::shared_ptr<Tracker> make_clearml(const Variables& variables);
std::shared_ptr<Tracker> make_csv(const Variables& variables);
std::shared_ptr<Tracker> make_jsonl(const Variables& variables);
std::shared_ptr<Tracker> make_mlflow(const Variables& variables);
std::shared_ptr<Tracker> make_polyaxon(const Variables& variables);
std::shared_ptr<Tracker> make_tensorboard(const Variables& variables);
std::shared_ptr<Tracker> make_visdom(const Variables& variables);
std::shared_ptr<Tracker> make_wandb(const Variables& variables);

/// `variables`, with the mode, server, entity and project from W&B's settings files where they have none.
Variables with_wandb_settings(Variables variables);

/// Whether a variable, such as MLFLOW_RUN_ID, tells this built-in tracker which of the server's runs to write.
bool is_given_a_run(const std::string& tracker, const Variables& variables);

/// For `Tracker::destination`: the address, and those of the variables `places` that are set.
std::string destination_of(std::string address, const Variables& variables, std::initializer_list<const char*> places);

/// The different names in a list with commas.
std::vector<std::string> tracker_names_in(std::string_view list);

/// Throws, listing the built-in trackers, unless `name` is one.
void check_built_in(const std::string& name);

std::vector<std::shared_ptr<Tracker>> make_built_in_trackers(std::string_view list,
                                                             const std::map<std::string, std::string>& variables);

/// For a tracker that has no NaN or infinity: whether `point` has to be left out, which is told once for each name.
bool skips_non_finite(const ScalarPoint& point, TrackerRun& run);

}  // namespace lockstep::detail
