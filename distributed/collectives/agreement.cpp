#include <lockstep/distributed/collectives/agreement.h>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {

std::optional<Dissent> find_dissent(const World& world, std::string_view text) {
  Consensus hashes{std::hash<std::string_view>()(text)};
  Dispatch::run(world, Plan{Call{}, [&](Group& group, const Call& call) {
                              group.checked_call(call, merging(hashes), [](Collectives& /*ranks*/) {});
                            }});
  if (!hashes.differs) return std::nullopt;
  const std::vector<std::string> texts = world.all_gather(text);
  for (int rank = 1; rank < world.size(); ++rank) {
    if (texts[rank] != texts.front()) return Dissent{rank, texts[rank], texts.front()};
  }
  return std::nullopt;
}

}  // namespace lockstep::detail
