#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include <lockstep/core/error.h>
#include <lockstep/models/exported/expression.h>

namespace lockstep::detail::exported {
namespace {

using c10::Scalar;
using Numbers = std::span<const Scalar>;
__extension__ using Wide = __int128;

bool any_float(Numbers numbers) {
  return std::ranges::any_of(numbers, &Scalar::isFloatingPoint);
}

Scalar narrowed(Wide number) {
  if (number < INT64_MIN || number > INT64_MAX) fail("a size overflows");
  return static_cast<int64_t>(number);
}

Scalar whole(double number) {
  if (!(std::abs(number) < 0x1p63)) fail(number, " cannot be made an integer");
  return static_cast<int64_t>(number);
}

template <class Operation>
Scalar combined(Numbers x) {
  if (any_float(x)) return Operation()(x[0].toDouble(), x[1].toDouble());
  return narrowed(Operation()(Wide{x[0].toLong()}, Wide{x[1].toLong()}));
}

template <class Comparison>
Scalar compared(Numbers x) {
  return any_float(x) ? Comparison()(x[0].toDouble(), x[1].toDouble()) : Comparison()(x[0].toLong(), x[1].toLong());
}

template <class Comparison>
Scalar foremost(Numbers x) {
  const Scalar& chosen = compared<Comparison>(x).toBool() ? x[0] : x[1];
  return any_float(x) ? chosen.toDouble() : chosen;
}

template <class Operation>
Scalar bitwise(Numbers x) {
  const int64_t bits = Operation()(x[0].toLong(), x[1].toLong());
  return x[0].isBoolean() && x[1].isBoolean() ? Scalar(bits != 0) : Scalar(bits);
}

Scalar floor_quotient(Numbers x) {
  if (any_float(x)) return std::floor(x[0].toDouble() / x[1].toDouble());
  const Wide dividend = x[0].toLong();
  const Wide divisor = x[1].toLong();
  if (divisor == 0) fail("a size is divided by 0");
  return narrowed(dividend / divisor - (dividend % divisor != 0 && (dividend < 0) != (divisor < 0) ? 1 : 0));
}

Scalar floor_remainder(Numbers x) {
  if (any_float(x)) return x[0].toDouble() - floor_quotient(x).toDouble() * x[1].toDouble();
  return narrowed(x[0].toLong() - Wide{floor_quotient(x).toLong()} * x[1].toLong());
}

Scalar power(Numbers x) {
  const double estimate = std::pow(x[0].toDouble(), x[1].toDouble());
  if (any_float(x) || x[1].toLong() < 0) return estimate;
  if (std::abs(estimate) < 0x1p53) return whole(std::round(estimate));
  Scalar exact = 1;  // The base is beyond 1, so this ends or overflows soon.
  for (int64_t done = 0; done < x[1].toLong(); ++done) exact = narrowed(Wide{exact.toLong()} * x[0].toLong());
  return exact;
}

template <Scalar (*Operation)(Numbers)>
Scalar shifted(Numbers x) {
  return Operation(std::array{x[0], power(std::array{Scalar(2), x[1]})});
}

Scalar truncated(Numbers x) {
  return any_float(x) ? whole(std::trunc(x[0].toDouble())) : x[0].toLong();
}

Scalar square_root(Numbers x) {
  return std::sqrt(x[0].toDouble());
}

constexpr auto kArithmetic = std::to_array<Arithmetic>({
    {"add", 2, combined<std::plus<>>},
    {"sub", 2, combined<std::minus<>>},
    {"mul", 2, combined<std::multiplies<>>},
    {"truediv", 2, [](Numbers x) -> Scalar { return x[0].toDouble() / x[1].toDouble(); }},
    {"floordiv", 2, floor_quotient},
    {"mod", 2, floor_remainder},
    {"pow", 2, power},
    {"lshift", 2, shifted<combined<std::multiplies<>>>},
    {"rshift", 2, shifted<floor_quotient>},
    {"and_", 2, bitwise<std::bit_and<>>},
    {"or_", 2, bitwise<std::bit_or<>>},
    {"eq", 2, compared<std::equal_to<>>},
    {"ne", 2, compared<std::not_equal_to<>>},
    {"lt", 2, compared<std::less<>>},
    {"le", 2, compared<std::less_equal<>>},
    {"gt", 2, compared<std::greater<>>},
    {"ge", 2, compared<std::greater_equal<>>},
    {"pos", 1, [](Numbers x) { return x[0]; }},
    {"neg", 1, [](Numbers x) { return combined<std::multiplies<>>(std::array{x[0], Scalar(-1)}); }},
    {"floor", 1, [](Numbers x) { return any_float(x) ? whole(std::floor(x[0].toDouble())) : x[0]; }},
    {"ceil", 1, [](Numbers x) { return any_float(x) ? whole(std::ceil(x[0].toDouble())) : x[0]; }},
    {"round", 1, [](Numbers x) { return any_float(x) ? whole(std::nearbyint(x[0].toDouble())) : x[0]; }},
    {"abs", 1,
     [](Numbers x) { return combined<std::multiplies<>>(std::array{x[0], Scalar(x[0].toDouble() < 0 ? -1 : 1)}); }},
    {"log2", 1, [](Numbers x) -> Scalar { return std::log2(x[0].toDouble()); }},
    {"trunc", 1, truncated},
    {"sym_int", 1, truncated},
    {"sym_float", 1, [](Numbers x) -> Scalar { return x[0].toDouble(); }},
    {"sym_not", 1, [](Numbers x) -> Scalar { return !x[0].toBool(); }},
    {"sym_sqrt", 1, square_root},
    {"_sym_sqrt", 1, square_root},
    {"sym_max", 2, foremost<std::greater<>>},
    {"sym_min", 2, foremost<std::less<>>},
    {"sym_ite", 3, [](Numbers x) { return x[0].toBool() ? x[1] : x[2]; }},
});

}  // namespace

const Arithmetic* find_arithmetic(std::string_view name) {
  const auto* const found = std::ranges::find(kArithmetic, name, &Arithmetic::name);
  return found == kArithmetic.end() ? nullptr : found;
}

}  // namespace lockstep::detail::exported
