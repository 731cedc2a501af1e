#include <lockstep/core/exact_sum.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace lockstep::detail {
namespace {

constexpr unsigned kDigitBits = 32;
constexpr uint64_t kDigitMask = 0xffffffff;
constexpr unsigned kFractionBits = 52;
constexpr int kLeastExponent = -1074;

constexpr size_t kAboveAll = ExactSum::kDigits;
constexpr size_t kBelowAll = kAboveAll + 1;
constexpr size_t kNotNumbers = kAboveAll + 2;

}  // namespace

void ExactSum::add(double term) {
  if (!std::isfinite(term)) {
    ++words_[std::isnan(term) ? kNotNumbers : term > 0 ? kAboveAll : kBelowAll];
    return;
  }
  const auto bits = std::bit_cast<uint64_t>(std::abs(term));
  // Where the significand's last bit stands, counted from that of the smallest double.
  const uint64_t place = std::max<uint64_t>(bits >> kFractionBits, 1) - 1;
  const uint64_t significand = bits - (place << kFractionBits);
  const uint64_t low = (significand & kDigitMask) << (place % kDigitBits);
  const uint64_t high = (significand >> kDigitBits) << (place % kDigitBits);
  const int64_t sign = term < 0 ? -1 : 1;
  const size_t first = place / kDigitBits;
  words_[first] += sign * static_cast<int64_t>(low & kDigitMask);
  words_[first + 1] += sign * static_cast<int64_t>((low >> kDigitBits) + (high & kDigitMask));
  words_[first + 2] += sign * static_cast<int64_t>(high >> kDigitBits);

  constexpr int64_t kTermsThatFit = int64_t{1} << 29U;
  if (++terms_since_carry_ == kTermsThatFit) carry();
}

/// Leaves the sign in the last digit alone, so that each sum has one form.
void ExactSum::carry() {
  for (size_t place = 0; place + 1 < kDigits; ++place) {
    const auto kept = static_cast<int64_t>(static_cast<uint64_t>(words_[place]) & kDigitMask);
    words_[place + 1] += (words_[place] - kept) / static_cast<int64_t>(kDigitMask + 1);
    words_[place] = kept;
  }
  terms_since_carry_ = 0;
}

double ExactSum::value() const {
  Words digits = words();
  if (digits[kNotNumbers] > 0 || (digits[kAboveAll] > 0 && digits[kBelowAll] > 0)) return NAN;
  if (digits[kAboveAll] > 0 || digits[kBelowAll] > 0) return digits[kAboveAll] > 0 ? INFINITY : -INFINITY;
  const bool is_negative = digits[kDigits - 1] < 0;
  if (is_negative) {
    for (int64_t& digit : digits) digit = -digit;
    digits = ExactSum(digits).words_;
  }
  double magnitude = 0;
  for (size_t place = 0; place < kDigits; ++place)
    magnitude += std::ldexp(static_cast<double>(digits[place]), static_cast<int>(place * kDigitBits) + kLeastExponent);
  return is_negative ? -magnitude : magnitude;
}

}  // namespace lockstep::detail
