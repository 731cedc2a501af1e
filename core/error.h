#pragma once

#include <cerrno>
#include <exception>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>

#include <lockstep/core/text.h>

namespace lockstep {

/// What Lockstep throws. The message says what is wrong, where, and what to do about it.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  /// The message is the parts, joined as by `operator<<`.
  template <class... Parts>
    requires(sizeof...(Parts) > 1)
  explicit Error(const Parts&... parts) : std::runtime_error(detail::concat(parts...)) {}
};

namespace detail {

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

/// Like `fail`, followed by the reason in `errno`.
template <class... Parts>
[[noreturn]] void fail_with_errno(const Parts&... parts) {
  const int code = errno;
  fail(parts..., ": ", std::generic_category().message(code));
}

/// The place of `name` among `choices`. Otherwise it throws that there is no such `kind` of thing.
size_t index_of_choice(std::string_view kind, std::string_view name, std::span<const std::string_view> choices);

/// The message of any exception, without the backtrace that LibTorch appends to its own.
std::string message_of(const std::exception_ptr& exception = std::current_exception());

}  // namespace detail
}  // namespace lockstep
