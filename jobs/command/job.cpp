#include <lockstep/jobs/job.h>

#include <yaml-cpp/emitter.h>

#include <algorithm>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/jobs/command/keys.h>
#include <lockstep/jobs/command/values.h>
#include <lockstep/jobs/run_folder.h>

namespace lockstep::jobs {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMostJobFileBytes = 65536;
constexpr const char* kCommandLine = "the command line";

/// Starts a comment that lists them as KEY=VALUE, so that one whose value is edited no longer counts.
constexpr std::string_view kDefaultsMark = "# Defaults that are chosen anew if the command line changes the job:";

std::vector<Setting> settings_of_file(const fs::path& file) {
  const std::string text = read_file(file, kMostJobFileBytes);
  std::vector<Setting> settings = settings_in(text, file);
  const size_t start = std::min(text.find(kDefaultsMark), text.size());
  const auto defaults = detail::split(text.substr(start, text.find_first_of("\r\n", start) - start), ' ');
  for (Setting& setting : settings)
    setting.is_default = std::ranges::count(defaults, setting.key + '=' + setting.text) > 0;
  return settings;
}

std::vector<Setting> settings_of_words(std::span<const std::string> words) {
  std::vector<Setting> settings;
  std::error_code unknown;
  if (!words.empty() && !words[0].starts_with('-') &&
      (words[0].find('=') == std::string::npos || fs::exists(words[0], unknown))) {
    const fs::path file = fs::is_directory(words[0], unknown) ? RunFolder{words[0]}.job() : fs::path(words[0]);
    if (!fs::exists(file, unknown))
      throw Error("there is no job file ", quote(file.string()), ". Give one, or words of the form KEY=VALUE");
    settings = settings_of_file(file);
    words = words.subspan(1);
  }
  for (std::string previous; const std::string& word : words) {
    const size_t sign = word.find('=');
    const Setting setting{.key = word.substr(0, sign), .text = word.substr(sign + 1), .place = kCommandLine};
    if (sign == std::string::npos && !word.starts_with('-')) {
      throw Error(quote(word), " is not of the form KEY=VALUE, with no space around the sign. A job file comes first, ",
                  "and a value with spaces goes in quotes");
    }
    // The shell makes such words of train-{0..9}.tar, and only the last would count.
    if (std::exchange(previous, setting.key) == setting.key && (previous == "data" || previous == "validation"))
      throw Error("the command line has ", quote(previous), " twice. Give one, and put a pattern in quotes");
    settings.push_back(setting);
    if (word.starts_with('-')) break;  // It will be refused as a key, which says more than its value would.
  }
  return settings;
}

/// For a task that is missing or unknown, those of all tasks, so that the first mistake is the one that is told.
std::vector<Key> keys_of_task(const std::string& task) {
  const auto& all = keys_by_task();
  const bool is_known = std::ranges::any_of(all, [&](const auto& entry) { return entry.first == task; });
  std::vector<Key> keys = common_keys();
  for (const auto& [name, own] : all) {
    if (name == task || !is_known) keys.insert(keys.end(), own.begin(), own.end());
  }
  return keys;
}

/// Also other readers than ours must take a number for a number.
std::string yaml_word_for(const Json& value) {
  std::string text = word_for(value);
  if (value.is_number_float() && text.find('.') == std::string::npos) text.insert(text.find('e'), ".0");
  return text;
}

void emit_value(YAML::Emitter& yaml, const Json& value) {
  if (value.is_object()) {
    yaml << YAML::BeginMap;
    for (const auto& [name, inner] : value.items()) emit_value(yaml << name, inner);
    yaml << YAML::EndMap;
    return;
  }
  const std::string text = yaml_word_for(value);
  if (value.is_string() && (truth_of(text) || text.find_first_of("0123456789+-=<") == 0)) yaml << YAML::DoubleQuoted;
  yaml << text;
}

}  // namespace

Job Job::parse(std::span<const std::string> words) {
  const std::vector<Setting> settings = settings_of_words(words);
  std::map<std::string, Setting> latest;
  for (const Setting& setting : settings) latest[setting.key] = setting;

  Job job;
  job.keys_ = keys_of_task(latest.contains("task") ? latest["task"].text : "");
  for (const Setting& setting : settings) {
    const auto key = std::ranges::find(job.keys_, setting.key, &Key::name);
    if (key == job.keys_.end()) refuse_unknown_key(setting, job.keys_);
    // A rate that suited one model or optimizer does not suit another.
    if (setting.place == kCommandLine && key->changes != Key::Changes::Nothing)
      std::erase_if(latest, [](const auto& entry) { return entry.second.is_default; });
  }
  if (latest.contains("data")) {
    const fs::path data = fs::path(latest["data"].text + '/').lexically_normal().parent_path();
    const bool has_name = !data.stem().empty() && data.string().find_first_of("*{") == std::string::npos &&
                          !data.filename().string().starts_with('.');
    latest.emplace("out", Setting{.text = "runs/" + (has_name ? data.stem().string() : "run"), .place = "its default"});
  }
  for (const Key& key : job.keys_) {
    const auto given = latest.find(key.name);
    if (given == latest.end()) {
      job.set_default(key.name, key.default_value);
      continue;
    }
    const Setting& setting = given->second;
    if (!setting.is_default) job.origins_[key.name] = {setting.place, setting.text.find_first_of("/~") != 0};
    job.values_[key.name] = setting.text;
    try {
      job.values_[key.name] = value_for(key, setting);
    } catch (const Error& error) {
      job.refuse(key.name, error.what());
    }
  }
  for (const char* needed : {"task", "model", "data"}) static_cast<void>(job.at(needed));
  return job;
}

const Json& Job::at(const std::string& key) const {
  if (has(key)) return values_.at(key);
  const auto known = std::ranges::find(keys_, key, &Key::name);
  if (known == keys_.end()) throw Error("this task has no key ", quote(key));
  throw Error("the job needs ", key, "=VALUE. ", known->help, known->choices.empty() ? "" : ": ",
              detail::join(known->choices));
}

void Job::set_default(const std::string& key, Json value) {
  if (!has(key) && !value.is_null()) values_[key] = std::move(value);
}

void Job::refuse(const std::string& key, const std::string& reason) const {
  if (!has(key)) throw Error(key, ": ", reason);
  const auto origin = origins_.find(key);
  throw Error(key, '=', printable(word_for(at(key))), " (",
              origin == origins_.end() ? "its default" : origin->second.place, "): ", reason);
}

std::string Job::to_yaml(const fs::path& folder) const {
  const fs::path base = fs::weakly_canonical(folder);
  Json nested = Json::object();
  std::string defaults(kDefaultsMark);
  for (const Key& key : keys_) {
    if (!has(key.name)) continue;
    Json value = at(key.name);
    if (key.default_value.is_null() && !origins_.contains(key.name))
      defaults += ' ' + key.name + '=' + yaml_word_for(value);
    if (key.name == "out" && fs::weakly_canonical(path("out")) == base) {
      value = ".";
    } else if (is_path_value(key, value) && origins_.contains(key.name) && origins_.at(key.name).is_relative_path) {
      const fs::path relative = path(key.name).lexically_relative(base);
      value = (*relative.begin() == ".." ? relative : "." / relative).string();
    }
    const size_t dot = key.name.find('.');
    const std::string group = key.name.substr(0, dot);
    (dot == std::string::npos || has(group) ? nested[key.name] : nested[group][key.name.substr(dot + 1)]) = value;
  }
  YAML::Emitter yaml;
  emit_value(yaml, nested);
  return detail::concat(yaml.c_str(), '\n', defaults, '\n');
}

}  // namespace lockstep::jobs
