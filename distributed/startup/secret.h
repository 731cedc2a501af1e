#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/core/environment.h>

namespace lockstep::detail {

inline constexpr const char* kSecretVariable = "LOCKSTEP_SECRET";

/// What the processes of one job share, and prove to each other without sending it.
class Secret {
 public:
  explicit Secret(std::string key) : key_(std::move(key)) {}

  /// Throws, naming its `source`, if `text` is short enough to be guessed.
  static Secret checked(std::string text, std::string_view source);

  /// The one in the variable, if that is set.
  static std::optional<Secret> given(const Environment& environment = {});

  /// HMAC-SHA-256, in hexadecimal.
  [[nodiscard]] std::string sign(std::string_view text) const;
  [[nodiscard]] bool has_signed(std::string_view text, std::string_view signature) const;

  /// Another secret, which tells nothing of this one, or of that for another purpose.
  [[nodiscard]] Secret derive(const std::string& purpose) const { return Secret(sign("derive " + purpose)); }

  /// AES-256-GCM. `unseal` gives nothing for bytes that this secret has not sealed.
  [[nodiscard]] std::vector<uint8_t> seal(std::span<const uint8_t> plain) const;
  [[nodiscard]] std::optional<std::vector<uint8_t>> unseal(std::span<const uint8_t> sealed) const;

 private:
  std::string key_;
};

/// 256 unpredictable bits, in hexadecimal.
std::string random_token();

}  // namespace lockstep::detail
