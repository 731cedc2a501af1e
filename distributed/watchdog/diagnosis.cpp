#include <lockstep/distributed/watchdog/diagnosis.h>

#include <algorithm>
#include <numeric>

namespace lockstep::detail {
namespace {

using State = RankStatus::State;

std::vector<int> those_in(State state, std::vector<int> ranks, const std::vector<RankStatus>& statuses) {
  std::erase_if(ranks, [&](int rank) { return statuses.at(rank).state != state; });
  return ranks;
}

std::string explain_overdue(const std::vector<int>& absent, const std::vector<RankStatus>& statuses, Seconds timeout) {
  if (absent.empty()) {
    return concat("every rank is waiting, and nothing has completed within the timeout of ", timeout.count(),
                  " s. Either groups are used in different orders, or the network has stalled");
  }
  const std::string& latest = statuses[absent.front()].collective;
  return concat(name_ranks(absent), " did not reach the collective within the timeout of ", timeout.count(),
                " s, and is stuck or busy ", latest.empty() ? "before its first one" : "after " + latest,
                ". If that work is meant to take so long, raise --timeout");
}

}  // namespace

std::string Verdict::message_for(int reader) const {
  return concat(thrower >= 0 && thrower != reader ? concat("rank ", thrower, " failed: ") : "", cause, context);
}

std::string list_by_rank(const std::vector<int>& ranks, const std::vector<std::string>& texts) {
  std::vector<std::pair<std::string, std::vector<int>>> groups;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (texts[i].empty()) continue;
    auto group = std::ranges::find_if(groups, [&](const auto& entry) { return entry.first == texts[i]; });
    if (group == groups.end()) group = groups.insert(group, {texts[i], {}});
    group->second.push_back(ranks[i]);
  }
  std::string list;
  for (const auto& [text, members] : groups) list += concat("\n  ", name_ranks(members), ": ", text);
  return list;
}

Verdict diagnose(const Alarm& alarm, const std::vector<RankStatus>& statuses, Seconds timeout) {
  std::vector<int> everyone(statuses.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  const std::vector<int> dead = those_in(State::Dead, everyone, statuses);
  const std::vector<int> silent = those_in(State::Silent, everyone, statuses);

  Verdict verdict{.lost = those_in(State::DeadLater, everyone, statuses)};
  for (const auto& ranks : {dead, silent}) verdict.lost.insert(verdict.lost.end(), ranks.begin(), ranks.end());
  if (alarm.kind == Alarm::Kind::Mismatch) {
    verdict.cause = alarm.text;
    return verdict;
  }

  if (alarm.kind == Alarm::Kind::Threw) {
    verdict.cause = alarm.text;
    verdict.thrower = alarm.rank;
    verdict.culprits = {alarm.rank};
  } else if (!dead.empty()) {
    verdict.culprits = dead;
    verdict.cause = concat(name_ranks(verdict.culprits),
                           " died: its process crashed, was killed or exited in the middle of the job");
  } else if (!silent.empty()) {
    verdict.culprits = silent;
    verdict.cause = concat(name_ranks(silent), " stopped responding (the timeout is ", timeout.count(),
                           " s): its process is frozen, or the network to it is cut");
  } else if (alarm.kind == Alarm::Kind::Overdue) {
    verdict.culprits = those_in(State::Running, alarm.members, statuses);
    // A member may itself be waiting, in another group, for a rank outside this one.
    if (verdict.culprits.empty()) verdict.culprits = those_in(State::Running, everyone, statuses);
    verdict.cause = explain_overdue(verdict.culprits, statuses, timeout);
  } else if (alarm.kind == Alarm::Kind::Transport) {
    verdict.cause = concat("communication failed on rank ", alarm.rank, ": ", alarm.text);
  } else {
    verdict.cause = concat("rank ", alarm.rank, " was silent for longer than the timeout of ", timeout.count(), " s");
  }

  std::vector<std::string> waits;
  waits.reserve(statuses.size());
  for (const RankStatus& status : statuses) {
    waits.push_back(status.state == State::Waiting ? "waiting in " + status.collective : "");
  }
  verdict.context = list_by_rank(everyone, waits);
  return verdict;
}

}  // namespace lockstep::detail
