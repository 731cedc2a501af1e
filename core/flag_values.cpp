#include <lockstep/core/flag_values.h>

#include <filesystem>

#include <lockstep/core/text.h>

namespace lockstep::detail {

FlagValues::Text FlagValues::text_of(const std::string& name, const std::string& text) {
  // Checkpoints and logs get shared.
  for (const char* ending : {"key", "token", "secret", "password"}) {
    if (name.ends_with(ending)) return std::nullopt;
  }
  std::error_code unknown;
  const bool is_path = text.find('/') != std::string::npos || std::filesystem::exists(text, unknown);
  return is_path ? std::nullopt : Text(quote(text));
}

FlagValues::Text FlagValues::text_of(const std::string& /*name*/, int64_t number) {
  return concat(number);
}

Identity FlagValues::operator()() const {
  Identity identity;
  for (const auto& [name, read] : texts_) {
    if (const Text text = read()) identity.set(name, *text, IfChanged::Note);
  }
  return identity;
}

}  // namespace lockstep::detail
