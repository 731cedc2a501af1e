#include <lockstep/core/flags.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include <CLI/CLI.hpp>

#include <lockstep/core/error.h>
#include <lockstep/core/identity.h>

namespace lockstep {

using detail::concat;
using detail::fail;

namespace {

// CLI11 would read 010 as octal and accept "nan", so numbers are converted here.
int64_t to_integer(const std::string& name, const std::string& text, int64_t least) {
  const auto value = detail::parse_integer(text);
  if (!value || *value < least) {
    fail(name, " must be a whole number", least > INT64_MIN ? concat(" from ", least, " up") : "", ", not ",
         quote(text));
  }
  return *value;
}

double to_number(const std::string& name, const std::string& text, std::optional<double> least) {
  double value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || stop != text.data() + text.size() || !std::isfinite(value) || value < least) {
    fail(name, " must be a number", least ? concat(" from ", *least, " up") : "", ", not ", quote(text));
  }
  return value;
}

/// Whether `typed` is `name` but for case, dashes and underscores, and one letter that is added, lost, wrong or
/// swapped.
bool is_misspelling(const std::string& typed, const std::string& name) {
  const auto letters_of = [](std::string flag) {
    std::erase_if(flag, [](char letter) { return letter == '-' || letter == '_'; });
    return CLI::detail::to_lower(flag);
  };
  std::string one = letters_of(typed);
  std::string other = letters_of(name);
  const auto [own_start, other_start] = std::ranges::mismatch(one, other);
  one.erase(one.begin(), own_start);
  other.erase(other.begin(), other_start);
  while (!one.empty() && !other.empty() && one.back() == other.back()) {
    one.pop_back();
    other.pop_back();
  }
  return std::max(one.size(), other.size()) <= 1 || (one.size() == 2 && other == std::string{one[1], one[0]});
}

/// A flag's value in the job's identity, or nothing for one that is left out.
using ComparedText = std::optional<std::string>;

ComparedText compared_text(const std::string& name, const std::string& text) {
  // Checkpoints and logs get shared.
  for (const char* ending : {"key", "token", "secret", "password"}) {
    if (name.ends_with(ending)) return std::nullopt;
  }
  std::error_code unknown;
  const bool is_path = text.find('/') != std::string::npos || std::filesystem::exists(text, unknown);
  return is_path ? std::nullopt : ComparedText(quote(text));
}

}  // namespace

struct Flags::Parser {
  CLI::App app;
  std::map<std::string, std::function<ComparedText()>> compared;  ///< Each reads its flag's variable.

  CLI::Option* add(const std::string& name, const std::string& kind, const std::string& help,
                   const std::function<void(const std::string&)>& assign) {
    return adding(name, [&] { return app.add_option_function<std::string>(name, assign, help); })
        ->type_name(kind)
        ->take_last();
  }

  /// Among the arguments that were passed over.
  void refuse_misspelt_flags() const {
    for (const std::string& argument : app.remaining()) {
      if (argument == "--") return;
      const std::string typed = argument.substr(0, argument.find('='));
      if (!typed.starts_with('-')) continue;
      for (const CLI::Option* option : app.get_options()) {
        if (is_misspelling(typed, option->get_name())) {
          fail("there is no flag ", quote(typed), ". Did you mean ", option->get_name(),
               "? If it is the program's own, add it to a lockstep::Flags");
        }
      }
    }
  }

  static CLI::Option* adding(const std::string& name, const std::function<CLI::Option*()>& add) {
    try {
      return add();
    } catch (const CLI::OptionAlreadyAdded&) {
      fail("the flag ", name,
           " was added twice. If it is one of lockstep::run's, read its value from the World, or rename yours");
    } catch (const CLI::ConstructionError& error) {
      fail("cannot add the flag ", quote(name), ": ", error.what());
    }
  }
};

Flags::Flags(const std::string& description) : parser_(std::make_unique<Parser>()) {
  parser_->app.description(description);
}

Flags::~Flags() = default;

void Flags::add(const std::string& name, int64_t& value, const std::string& help, int64_t least) {
  parser_->compared[name] = [&value] { return concat(value); };
  parser_->add(name, "N", help, [=, &value](const std::string& text) { value = to_integer(name, text, least); })
      ->default_str(concat(value));
}

void Flags::add(const std::string& name, std::optional<int64_t>& value, const std::string& help, int64_t least) {
  parser_->compared[name] = [&value] { return value ? concat(*value) : "not given"; };
  parser_->add(name, "N", help, [=, &value](const std::string& text) { value = to_integer(name, text, least); });
}

void Flags::add(const std::string& name, double& value, const std::string& help, std::optional<double> least) {
  parser_->compared[name] = [&value] { return detail::rounded_text(value); };
  parser_->add(name, "X", help, [=, &value](const std::string& text) { value = to_number(name, text, least); })
      ->default_str(concat(value));
}

void Flags::add(const std::string& name, std::optional<double>& value, const std::string& help,
                std::optional<double> least) {
  parser_->compared[name] = [&value] { return value ? detail::rounded_text(*value) : "not given"; };
  parser_->add(name, "X", help, [=, &value](const std::string& text) { value = to_number(name, text, least); });
}

void Flags::add(const std::string& name, std::string& value, const std::string& help,
                const std::vector<std::string>& choices) {
  parser_->compared[name] = [name, &value] { return compared_text(name, value); };
  const auto assign = [=, &value](const std::string& text) {
    if (!choices.empty() && std::ranges::find(choices, text) == choices.end()) {
      fail(name, " must be one of ", detail::join(choices), ", not ", quote(text));
    }
    value = text;
  };
  parser_->add(name, choices.empty() ? "TEXT" : detail::join(choices, "|"), help, assign)->default_str(value);
}

void Flags::add(const std::string& name, std::filesystem::path& value, const std::string& help,
                const std::string& variable) {
  const auto assign = [=, &value](const std::string& text) {
    if (text.empty()) fail(name, " must be a path, but is empty");
    value = text;
  };
  parser_->add(name, "PATH", help, assign)->default_str(value.string())->envname(variable);
}

void Flags::add(const std::string& name, bool& value, const std::string& help) {
  parser_->compared[name] = [&value] { return value ? "on" : "off"; };
  Parser::adding(name, [&] { return parser_->app.add_flag(name, value, help); });
}

void Flags::may_differ(const std::string& name) {
  if (parser_->app.get_option_no_throw(name) == nullptr)
    fail("may_differ needs a flag that has been added, and there is no ", quote(name));
  parser_->compared.erase(name);
}

std::function<Identity()> Flags::detail_identity() const {
  return [compared = parser_->compared] {
    Identity identity;
    for (const auto& [name, read] : compared) {
      // An elastic job's nodes may differ in --resume, and a resumed run does from the saved one.
      if (const ComparedText text = read(); text && name != "--resume") identity.set(name, *text, IfChanged::Note);
    }
    return identity;
  };
}

void Flags::detail_ignore_unknown() {
  parser_->app.allow_extras();
}

std::optional<std::string> Flags::parse(int argc, const char* const* argv) {
  try {
    parser_->app.parse(argc, argv);
    parser_->refuse_misspelt_flags();
    return std::nullopt;
  } catch (const CLI::CallForHelp&) {
    return parser_->app.help();
  } catch (const CLI::ParseError& error) {
    fail(printable(error.what()), ". --help lists the flags");
  }
}

}  // namespace lockstep
