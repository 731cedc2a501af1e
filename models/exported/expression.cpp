#include <lockstep/models/exported/expression.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include <lockstep/core/text.h>

namespace lockstep::detail::exported {
namespace {

struct Spelling {
  std::string_view text;
  std::string_view arithmetic;
  int precedence = 0;
};

constexpr int kNotPrecedence = 3;
constexpr int kSignPrecedence = 10;

/// Python's. A longer one stands before any that it starts with.
constexpr auto kInfix = std::to_array<Spelling>({
    {"or ", "or_", 1},     {"and ", "and_", 2}, {"<<", "lshift", 7}, {">>", "rshift", 7}, {"==", "eq", 4},
    {"!=", "ne", 4},       {"<=", "le", 4},     {">=", "ge", 4},     {"<", "lt", 4},      {">", "gt", 4},
    {"|", "or_", 5},       {"&", "and_", 6},    {"+", "add", 8},     {"-", "sub", 8},     {"**", "pow", 11},
    {"//", "floordiv", 9}, {"*", "mul", 9},     {"/", "truediv", 9}, {"%", "mod", 9},
});

/// SymPy's and Python's other names for the functions of arithmetic.cpp.
constexpr auto kSynonyms = std::to_array<Spelling>({
    {"Integer", "pos"},
    {"Add", "add"},
    {"Mul", "mul"},
    {"Pow", "pow"},
    {"PowByNatural", "pow"},
    {"FloatPow", "pow"},
    {"FloorDiv", "floordiv"},
    {"CleanDiv", "floordiv"},
    {"Mod", "mod"},
    {"PythonMod", "mod"},
    {"Max", "sym_max"},
    {"Min", "sym_min"},
    {"max", "sym_max"},
    {"min", "sym_min"},
    {"Rational", "truediv"},
    {"IntTrueDiv", "truediv"},
    {"FloatTrueDiv", "truediv"},
    {"ToFloat", "sym_float"},
    {"TruncToInt", "trunc"},
    {"FloorToInt", "floor"},
    {"CeilToInt", "ceil"},
    {"ceiling", "ceil"},
    {"sqrt", "sym_sqrt"},
});

}  // namespace

class Expression::Parser {
 public:
  struct Unreadable {};

  explicit Parser(std::string_view text) : rest_(text) {}

  Expression whole() {
    operation(0);
    if (!rest_.empty()) throw Unreadable();
    return std::move(result_);
  }

 private:
  bool take(std::string_view token) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) throw Unreadable();
  }

  std::string_view take_until(size_t end) {
    const std::string_view taken = rest_.substr(0, end);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view word() {
    const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    return take_until(std::ranges::find_if_not(rest_, is_letter) - rest_.begin());
  }

  std::string_view key() {
    if (!take("'")) return word();
    const std::string_view text = take_until(rest_.find('\''));
    expect("'");
    return text;
  }

  void emit(std::string_view arithmetic) { result_.steps_.push_back({find_arithmetic(arithmetic)}); }

  /// Reads on while the operators bind more tightly than `precedence`.
  void operation(int precedence) {
    constexpr int kDeepest = 64;
    if (++depth_ > kDeepest) throw Unreadable();
    operand();
    for (take(""); true; take("")) {
      const auto* infix = std::ranges::find_if(kInfix, [&](const Spelling& it) { return rest_.starts_with(it.text); });
      if (infix == kInfix.end() || infix->precedence <= precedence) break;
      take(infix->text);
      operation(infix->text == "**" ? kSignPrecedence : infix->precedence);
      emit(infix->arithmetic);
    }
    --depth_;
  }

  void operand() {
    if (take("not ")) {
      operation(kNotPrecedence);
      emit("sym_not");
    } else if (take("-")) {
      operation(kSignPrecedence);
      emit("neg");
    } else if (take("(")) {
      operation(0);
      expect(")");
    } else if (take("Symbol(")) {
      result_.steps_.push_back({.variable = std::string(key())});
      take_until(rest_.find(')'));
      expect(")");
    } else if (take("L[")) {
      place();
    } else if (!rest_.empty() && std::isdigit(static_cast<unsigned char>(rest_.front())) != 0) {
      number();
    } else {
      call();
    }
  }

  void number() {
    double value = 0;
    const std::string_view digits =
        take_until(std::from_chars(rest_.data(), rest_.data() + rest_.size(), value).ptr - rest_.data());
    const std::optional<int64_t> integer = parse_integer(digits);
    result_.steps_.push_back({.number = integer ? c10::Scalar(*integer) : c10::Scalar(value)});
  }

  /// The rest of `L['batch']['ids'].size()[0]`, which becomes "batch.ids.size()[0]".
  void place() {
    std::string path(key());
    expect("]");
    while (true) {
      if (take(".size()[")) {
        path += concat(".size()[", word(), ']');
        expect("]");
      } else if (take("[")) {
        path += concat('.', key());
        expect("]");
      } else if (take(".")) {
        path += concat('.', word());
      } else {
        break;
      }
    }
    result_.steps_.push_back({.variable = std::move(path)});
  }

  void call() {
    std::string_view name = word();
    while (take(".")) name = word();
    const auto* synonym = std::ranges::find(kSynonyms, name, &Spelling::text);
    const Arithmetic* function = find_arithmetic(synonym == kSynonyms.end() ? name : synonym->arithmetic);
    if (function == nullptr) throw Unreadable();
    expect("(");
    size_t count = 0;
    do {
      operation(0);
      if (++count >= function->operands) result_.steps_.push_back({function});  // Sums and products have any number.
    } while (take(","));
    if (count != function->operands && (count < 2 || function->operands != 2)) throw Unreadable();
    expect(")");
  }

  std::string_view rest_;
  int depth_ = 0;
  Expression result_;
};

std::optional<Expression> Expression::parse(std::string_view text) {
  constexpr size_t kLongest = 1U << 14U;
  if (text.size() > kLongest) return std::nullopt;
  try {
    return Parser(text).whole();
  } catch (const Parser::Unreadable&) {
    return std::nullopt;
  }
}

std::optional<c10::Scalar> Expression::evaluate(const Sizes& sizes) const {
  std::vector<c10::Scalar> stack;
  for (const auto& [function, variable, number] : steps_) {
    if (function != nullptr) {
      const c10::Scalar result = function->apply(std::span(stack).last(function->operands));
      stack.resize(stack.size() - function->operands + 1);
      stack.back() = result;
    } else if (variable.empty()) {
      stack.push_back(number);
    } else if (const auto size = sizes.find(variable); size != sizes.end()) {
      stack.emplace_back(size->second);
    } else {
      return std::nullopt;
    }
  }
  return stack.back();
}

std::vector<std::string> Expression::variables() const {
  std::vector<std::string> names;
  for (const Step& step : steps_) {
    if (!step.variable.empty()) names.push_back(step.variable);
  }
  return names;
}

std::string_view Expression::outermost() const {
  return steps_.back().function == nullptr ? "" : steps_.back().function->name;
}

}  // namespace lockstep::detail::exported
