#pragma once

#include <cstdint>
#include <string_view>

#include <lockstep/torch_internals/backward_on_this_thread.h>

namespace lockstep {

/// The ranks that run a handler, or go first in `World::rank_zero_first`.
enum class Scope : uint8_t { EveryRank, RankZero, FirstOnEachNode };

// NOLINTBEGIN(readability-identifier-naming): they read as words in a call of Engine::on
inline constexpr Scope on_every_rank = Scope::EveryRank;
inline constexpr Scope on_rank_zero = Scope::RankZero;
inline constexpr Scope on_each_node = Scope::FirstOnEachNode;
// NOLINTEND(readability-identifier-naming)

namespace detail {

class Group;
struct Call;

/// While it lives, this thread is in code that only the ranks of `scope` within `group` are running. `description`
/// names that code, and must outlive the guard.
class NarrowScope {
 public:
  NarrowScope(const Group& group, Scope scope, std::string_view description);

  /// For code in which any collective is an error.
  explicit NarrowScope(std::string_view description);

  NarrowScope(const NarrowScope&) = delete;
  NarrowScope& operator=(const NarrowScope&) = delete;
  ~NarrowScope();

  /// Throws if `call` on `group` needs a rank that is not running this thread's code. It throws for the scope's own
  /// group even when that has one rank, so that the mistake shows before the program is scaled up.
  static void check(const Group& group, const Call& call);

  [[nodiscard]] static bool is_active();

 private:
  [[nodiscard]] bool allows(const Group& group) const;

  const NarrowScope* outer_;
  const Group* group_ = nullptr;
  Scope scope_ = Scope::EveryRank;
  std::string_view description_;
  BackwardOnThisThread backward_;
};

}  // namespace detail
}  // namespace lockstep
