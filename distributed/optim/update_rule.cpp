#include <lockstep/distributed/optim/update_rule.h>

#include <cmath>

#include <lockstep/core/error.h>

namespace lockstep {

double RuleOption::get() const {
  constexpr int64_t kLargestExact = int64_t{1} << 53;
  const auto* const whole = std::get_if<int64_t*>(&value_);
  if (whole != nullptr && (**whole > kLargestExact || **whole < -kLargestExact)) {
    detail::fail("the optimizer's option ", quote(name_), " is ", **whole,
                 ", but only whole numbers up to 2^53 can be saved");
  }
  return std::visit([](const auto* member) { return static_cast<double>(*member); }, value_);
}

void RuleOption::set(double value) const {
  if (std::holds_alternative<int64_t*>(value_) && !(std::abs(value) <= 0x1p53 && std::trunc(value) == value)) {
    detail::fail("the optimizer's option ", quote(name_), " is a whole number, so it cannot be ", value);
  }
  std::visit([&]<class Member>(Member* member) { *member = static_cast<Member>(value); }, value_);
}

void check_rule_option(std::string_view rule, std::string_view option, double value, double limit) {
  if (!(value >= 0 && value < limit)) {
    detail::fail(rule, "'s ", option, " must be at least 0",
                 std::isfinite(limit) ? detail::concat(" and below ", limit) : " and finite", ", not ", value);
  }
}

}  // namespace lockstep
