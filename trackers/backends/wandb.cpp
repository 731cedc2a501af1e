#include <lockstep/trackers/backends/wandb.h>

#include <array>

#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/record.h>

namespace lockstep::detail {
namespace {

std::string value_text(const ScalarPoint& point) {
  return number_text(point.value);
}

std::string value_text(const HistogramPoint& point) {
  return json_text({{"_type", "histogram"}, {"values", point.counts}, {"bins", point.edges}});
}

std::string without(const std::string& text, std::u32string_view refused) {
  return keep_characters(text, [&](char32_t one) { return refused.find(one) == std::u32string_view::npos; }, 128);
}

}  // namespace

int Wandb::exit_code(RunStatus status) {
  return std::array{0, 1, 143}.at(static_cast<size_t>(status));
}

void Wandb::choose_names(TrackerRun& opened) {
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

std::string Wandb::key_of(const char* kind, const std::string& original) {
  const bool is_reserved = original.starts_with('_') || original == kStepKey;
  return claim_name(run->notes, kind, original, is_reserved ? "user/" + original : original);
}

template <class Point>
void Wandb::write(std::span<const Point> points) {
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

void Wandb::write_scalars(std::span<const ScalarPoint> points) {
  write(points);
}

void Wandb::write_histograms(std::span<const HistogramPoint> points) {
  write(points);
}

std::shared_ptr<Tracker> make_wandb(const Variables& variables) {
  const Variables settings = with_wandb_settings(variables);
  const std::string mode = first_given({settings.get("WANDB_MODE"), "online"});
  if (mode == "disabled") return nullptr;
  if (mode == "shared") {
    fail(
        "W&B's mode is shared, in which several processes write one run, and Lockstep would overwrite their rows. "
        "Rank 0 logs for the whole job, so set WANDB_MODE=online");
  }
  if (mode != "online" && mode != "run" && mode != "offline" && mode != "dryrun")
    fail("WANDB_MODE, or the mode in W&B's settings file, is ", quote(mode),
         ", but must be online, offline or disabled");
  const std::string api_key = mode == "online" || mode == "run" ? wandb_api_key_in(settings) : "";
  if (api_key.empty()) return make_offline_wandb(settings);
  return make_online_wandb(settings, api_key);
}

}  // namespace lockstep::detail
