#include <lockstep/core/error.h>

#include <algorithm>

#include <c10/util/Exception.h>

namespace lockstep::detail {

size_t index_of_choice(std::string_view kind, std::string_view name, std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, name);
  if (found == choices.end()) fail("there is no ", kind, ' ', quote(name), ". Choose one of ", join(choices));
  return found - choices.begin();
}

std::string message_of(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

}  // namespace lockstep::detail
