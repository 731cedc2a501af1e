#include <lockstep/distributed/job_identity.h>

#include <algorithm>

#include <lockstep/distributed/collectives/agreement.h>
#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {
namespace {

Identity& program_flags() {
  static Identity flags;
  return flags;
}

/// The ranks whose part of that name is as `rank`'s.
std::vector<int> ranks_alike(const std::vector<Identity>& all, const std::string& name, int rank) {
  std::vector<int> ranks;
  for (int other = 0; other < std::ssize(all); ++other) {
    const auto part = all[other].parts().find(name);
    if (part != all[other].parts().end() && part->second.values == all[rank].parts().at(name).values)
      ranks.push_back(other);
  }
  return ranks;
}

/// Without the parts that some rank lacks. A dataset that one rank finds to be random is so on all.
Identity common_parts(const std::vector<Identity>& all) {
  Identity common;
  for (const auto& part : all.front().parts()) {
    if (std::ranges::all_of(all, [&](const Identity& other) { return other.parts().contains(part.first); }))
      common.set_list(part.first, part.second.values);
  }
  return common;
}

}  // namespace

void set_program_flags(Identity flags) {
  program_flags() = std::move(flags);
}

Identity job_identity(const World& world) {
  Identity identity = program_flags();
  if (!world.device().is_cpu()) {
    const std::optional<bool> tf32 = Dispatch::job(world).options().cuda_tf32;
    identity.set("cuda_tf32", tf32 ? (*tf32 ? "on" : "off") : "auto");
  }
  return identity;
}

void check_same_identity(const World& world, const Identity& identity, std::string_view advice) {
  if (world.size() == 1) return;
  const std::string own = encode_identity(identity);
  if (!find_dissent(world, own)) return;
  std::vector<Identity> all(world.size());
  std::ranges::transform(world.all_gather(own), all.begin(), decode_identity);
  const Identity first = common_parts(all);
  for (int rank = 1; rank < world.size(); ++rank) {
    std::vector<std::string> differences;
    for (const ChangedPart& change : list_changes(first, all[rank])) {
      differences.push_back(concat(change.name, ": ", change.before, " on ",
                                   name_ranks(ranks_alike(all, change.name, 0)), ", but ", change.after, " on ",
                                   name_ranks(ranks_alike(all, change.name, rank))));
    }
    if (differences.empty()) continue;
    throw SharedError(concat("the ranks differ in ", join(differences, "; and in "), ". ", advice),
                      Dispatch::group(world).members().at(rank));
  }
}

}  // namespace lockstep::detail
