#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

namespace lockstep::jobs {

using Json = nlohmann::ordered_json;

/// A key of the job file. A nested one has dots in its name, as in "augment.flip".
struct Key {
  enum class Kind : uint8_t {
    Flag,
    Whole,
    Number,
    Text,
    Path,         ///< Relative to where it was written.
    NameOrPath,   ///< A Path if there is such a file or folder, and otherwise a Text. It may end in ":function".
    PathOrShare,  ///< A Number between 0 and 1, or else a Path.
  };

  /// What is no longer the same if its value changes.
  enum class Changes : uint8_t { Nothing, Training, Preparation };

  std::string name;
  Kind kind;
  Changes changes;
  std::string help;

  /// Null if it has none, or if the model and the data decide.
  Json default_value = {};

  std::vector<std::string> choices = {};
  double least = 0;
  double most = 1e15;
};

/// The values of a job's keys, each of the right kind and in range. Paths are absolute.
class Job {
 public:
  /// `words` are a job file, which is optional, and then any number of KEY=VALUE. Throws for any mistake in them.
  static Job parse(std::span<const std::string> words);

  [[nodiscard]] bool has(const std::string& key) const { return values_.contains(key); }

  /// Throws, asking for the key, if it has no value.
  [[nodiscard]] const Json& at(const std::string& key) const;

  template <class Value>
  [[nodiscard]] Value get(const std::string& key) const {
    return at(key).get<Value>();
  }

  template <class Value>
  [[nodiscard]] std::optional<Value> find(const std::string& key) const {
    return has(key) ? std::optional(get<Value>(key)) : std::nullopt;
  }

  [[nodiscard]] std::filesystem::path path(const std::string& key) const { return get<std::string>(key); }

  /// Gives `key` this value unless it has one.
  void set_default(const std::string& key, Json value);

  /// Throws an Error that names the key, its value and where that was written, followed by `reason`.
  [[noreturn]] void refuse(const std::string& key, const std::string& reason) const;

  /// Those of every job, and those of its task.
  [[nodiscard]] const std::vector<Key>& keys() const { return keys_; }

  /// One flat object, by the keys' names.
  [[nodiscard]] const Json& values() const { return values_; }

  /// A job file that gives these values if it lies in `folder`.
  [[nodiscard]] std::string to_yaml(const std::filesystem::path& folder) const;

 private:
  struct Origin {
    std::string place;  ///< Such as "line 3 of 'job.yaml'".
    bool is_relative_path = false;
  };

  std::vector<Key> keys_;
  Json values_ = Json::object();
  std::map<std::string, Origin> origins_;
};

}  // namespace lockstep::jobs
