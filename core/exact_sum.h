#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace lockstep::detail {

/// A sum of doubles with no rounding, so that neither their order nor their grouping can show in its value.
class ExactSum {
 public:
  /// Digits of 32 bits that span all doubles, and then the counts of the two infinities and of NaN.
  static constexpr size_t kDigits = 67;
  using Words = std::array<int64_t, kDigits + 3>;

  ExactSum() = default;

  /// From the element-wise sum of the `words` of fewer than 2^30 others.
  explicit ExactSum(const Words& words) : words_(words) { carry(); }

  void add(double term);

  [[nodiscard]] Words words() const { return ExactSum(words_).words_; }

  /// The sum itself if a double can hold it, and otherwise within two units in the last place.
  [[nodiscard]] double value() const;

 private:
  void carry();

  Words words_{};
  int64_t terms_since_carry_ = 0;
};

}  // namespace lockstep::detail
