#include <lockstep/handlers/checkpoint/rank_zero.h>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {

std::string on_rank_zero_for_all(const World& world, const std::function<std::string()>& work) {
  std::string reply;
  try {
    if (world.rank() == 0) reply = '+' + work();
  } catch (...) {
    reply = '-' + message_of();
  }
  reply = world.labelled("rank 0's work on checkpoints").broadcast(reply);
  if (reply.starts_with('-')) throw SharedError(reply.substr(1), Dispatch::group(world).members().front());
  return reply.substr(1);
}

}  // namespace lockstep::detail
