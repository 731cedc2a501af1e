#include <lockstep/distributed/scope.h>

#include <algorithm>
#include <utility>

#include <lockstep/core/error.h>
#include <lockstep/distributed/collectives/group.h>

namespace lockstep::detail {
namespace {

thread_local const NarrowScope* innermost = nullptr;

}  // namespace

NarrowScope::NarrowScope(const Group& group, Scope scope, std::string_view description)
    : outer_(std::exchange(innermost, this)), group_(&group), scope_(scope), description_(description) {}

NarrowScope::NarrowScope(std::string_view description)
    : outer_(std::exchange(innermost, this)), description_(description) {}

NarrowScope::~NarrowScope() {
  innermost = outer_;
}

bool NarrowScope::is_active() {
  return innermost != nullptr;
}

bool NarrowScope::allows(const Group& group) const {
  if (&group == group_) return false;
  if (group.size() == 1) return true;
  return std::ranges::all_of(group.members(), [&](int member) {
    const auto found = std::ranges::find(group_->members(), member);
    return found != group_->members().end() &&
           group_->in_scope(scope_, static_cast<int>(found - group_->members().begin()));
  });
}

void NarrowScope::check(const Group& group, const Call& call) {
  for (const NarrowScope* guard = innermost; guard != nullptr; guard = guard->outer_) {
    if (guard->group_ == nullptr)
      fail(call.describe(), " was called inside ", guard->description_, ", which can hold no collective");
    if (call.is_request() || guard->allows(group)) continue;
    fail(call.describe(), " was called inside ", guard->description_,
         ", which the ranks do not all run together, so the others would never join it. Call it on every rank, or use "
         "World::alone()");
  }
}

}  // namespace lockstep::detail
