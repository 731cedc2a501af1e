#include <lockstep/core/exact_sum.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include <lockstep/core/sample_random.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

double exact_sum_of(const std::vector<double>& terms) {
  detail::ExactSum sum;
  for (const double term : terms) sum.add(term);
  return sum.value();
}

TEST(SumWithoutRounding, KeepsWhatFloatingPointLoses) {
  using Limits = std::numeric_limits<double>;
  EXPECT_EQ(exact_sum_of({}), 0);
  EXPECT_EQ(exact_sum_of({1e300, -0.1, -1e300}), -0.1);
  EXPECT_EQ(exact_sum_of({Limits::max(), Limits::max(), -Limits::max()}), Limits::max());
  EXPECT_EQ(exact_sum_of({1, Limits::denorm_min(), -1, Limits::min()}), Limits::min() + Limits::denorm_min());
  EXPECT_EQ(exact_sum_of({Limits::max(), Limits::max()}), INFINITY);
  EXPECT_EQ(exact_sum_of({1, -INFINITY}), -INFINITY);
  EXPECT_TRUE(std::isnan(exact_sum_of({INFINITY, -INFINITY})));
  EXPECT_TRUE(std::isnan(exact_sum_of({1, NAN})));
}

TEST(SumWithoutRounding, IsThatOfIntegersInAnyOrderAndGrouping) {
  SampleRandom random(0);
  for (int exponent = -1070; exponent < 960; exponent += 7) {
    std::vector<double> terms;
    int64_t total = 0;
    for (int count = 0; count < 30; ++count) {
      const int64_t whole = std::uniform_int_distribution<int64_t>(-(1LL << 47), 1LL << 47)(random);
      const double noise = std::ldexp(whole, std::uniform_int_distribution(-1074, 970)(random));
      total += whole;
      terms.insert(terms.end(), {std::ldexp(whole, exponent), noise, -noise});
    }
    std::ranges::shuffle(terms, random);
    std::array<detail::ExactSum, 2> groups;
    for (const double term : terms) groups.at(random() % 2).add(term);
    detail::ExactSum::Words words;
    std::ranges::transform(groups[0].words(), groups[1].words(), words.begin(), std::plus());
    EXPECT_EQ(detail::ExactSum(words).value(), std::ldexp(total, exponent));
  }
}

}  // namespace
}  // namespace lockstep::testing
