#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// What a resume does about a part of the job's identity that is not as in the checkpoint.
enum class IfChanged : uint8_t {
  Note,     ///< It logs both values. This is for what may not change the result, as a program's flags.
  Warn,     ///< It warns of both values.
  Restore,  ///< It also gives the value in use, for what loading the checkpoint overwrites.
  Refuse,   ///< It throws, unless the Checkpointer's `strict` is off.
};

/// What makes a job the one that it is, in named parts. Ranks compare it before they train, and a resume compares it
/// with the checkpoint's. A part that only one side has is not compared. See docs/checkpoints.md.
class Identity {
 public:
  struct Part {
    std::vector<std::string> values;
    IfChanged if_changed = IfChanged::Warn;
  };

  /// A name reads well in a sentence, as "the tokenizer" does.
  void set(const std::string& name, std::string_view value, IfChanged if_changed = IfChanged::Warn);
  void set(const std::string& name, double value, IfChanged if_changed = IfChanged::Warn);
  void set_list(const std::string& name, std::vector<std::string> values, IfChanged if_changed = IfChanged::Warn);

  /// Takes those parts of `other` that this one lacks.
  void add(const Identity& other) { parts_.insert(other.parts_.begin(), other.parts_.end()); }

  [[nodiscard]] const std::map<std::string, Part>& parts() const { return parts_; }

 private:
  std::map<std::string, Part> parts_;
};

namespace detail {

/// As a part's value: without the last digits, which depend on how the number was computed.
std::string rounded_text(double number);

/// The names and the values: a line for each part, with tabs between those.
std::string encode_identity(const Identity& identity);
Identity decode_identity(std::string_view text);

struct ChangedPart {
  std::string name;
  IfChanged if_changed;  ///< That of `after`.

  // Of a long list, only the place where they first differ.
  std::string before;
  std::string after;
};

std::vector<ChangedPart> list_changes(const Identity& before, const Identity& after);

/// A part's values for a message. Of a long list it gives a few, from the place `first` on.
std::string excerpt_of(const std::vector<std::string>& values, size_t first = 0);

}  // namespace detail
}  // namespace lockstep
