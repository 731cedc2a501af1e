#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include <c10/core/GradMode.h>

namespace lockstep {
namespace detail {

/// Runs `first`, and drops what autograd saves in it. `again` must do the same work, and is called during backward.
void run_recomputed(const std::function<void()>& first, std::function<void()> again);

}  // namespace detail

/// Returns `function(arguments...)`, but keeps none of its activations. Backward calls it again to get them, with the
/// same random numbers, autocast and buffers, so the gradients have the same bits and batch norms count the batch once.
///
/// Both are copied for that call. Pass the block's inputs as `arguments`, and capture by reference only what outlives
/// backward, as a module does. The second call ends early, by an exception, which `function` must let through.
template <class Function, class... Arguments>
auto recompute(Function function, Arguments... arguments) {
  auto call = [function = std::move(function), ... arguments = std::move(arguments)]() mutable {
    return std::invoke(function, std::as_const(arguments)...);
  };
  if (!c10::GradMode::is_enabled()) return call();
  const auto shared = std::make_shared<decltype(call)>(std::move(call));
  std::optional<decltype((*shared)())> result;
  detail::run_recomputed([&] { result.emplace((*shared)()); }, [shared] { (*shared)(); });
  return std::move(result).value();
}

}  // namespace lockstep
