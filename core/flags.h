#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

class Identity;

/// A program's command-line flags, for `lockstep::run` to parse beside its own. Each variable's present value is its
/// default, and the variable must outlive parsing. CLI11 does the work, out of sight so that programs compile quickly.
class Flags {
 public:
  explicit Flags(const std::string& description = "");
  Flags(const Flags&) = delete;
  Flags& operator=(const Flags&) = delete;
  ~Flags();

  /// Numbers are decimal and finite, and refused below `least`.
  void add(const std::string& name, int64_t& value, const std::string& help, int64_t least = INT64_MIN);
  void add(const std::string& name, std::optional<int64_t>& value, const std::string& help, int64_t least = INT64_MIN);
  void add(const std::string& name, double& value, const std::string& help, std::optional<double> least = {});
  void add(const std::string& name, std::optional<double>& value, const std::string& help,
           std::optional<double> least = {});

  /// With `choices`, any other text is refused.
  void add(const std::string& name, std::string& value, const std::string& help,
           const std::vector<std::string>& choices = {});

  /// `variable` names an environment variable that stands in when the flag is absent.
  void add(const std::string& name, std::filesystem::path& value, const std::string& help,
           const std::string& variable = "");

  /// A switch, which takes no value.
  void add(const std::string& name, bool& value, const std::string& help);

  /// Ranks must agree on their flags, and a resume names those that have changed. This exempts one that has been added,
  /// such as a number of threads. `--resume`, paths, and texts whose flags end in "key", "token", "secret" or
  /// "password" are exempt as it is.
  void may_differ(const std::string& name);

  /// What gives the values of the flags that have been added so far, once they are parsed.
  [[nodiscard]] std::function<Identity()> detail_identity() const;

  /// Makes `parse` pass over arguments that were not added, unless one is a misspelling of one that was.
  void detail_ignore_unknown();

  /// Sets the variables, or throws an Error that names the flag. Returns the help text if it was asked for.
  std::optional<std::string> parse(int argc, const char* const* argv);

 private:
  struct Parser;
  std::unique_ptr<Parser> parser_;
};

}  // namespace lockstep
