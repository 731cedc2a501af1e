// Group's sends and receives. Each side first tells the other what it is about to do.

#include <lockstep/distributed/collectives/group.h>
#include <lockstep/distributed/job_error.h>

namespace lockstep::detail {

void Group::pass_messages(const std::optional<Message>& outgoing, const std::optional<Message>& incoming) {
  struct Side {
    Message message;
    int peer;
    Call of_peer;
  };
  std::vector<Side> sides;
  auto concerned = std::make_shared<std::vector<int>>(1, fabric_->rank);
  for (const std::optional<Message>& message : {outgoing, incoming}) {
    if (!message) continue;
    sides.push_back({*message, members()[message->call.root]});
    if (std::ranges::count(*concerned, sides.back().peer) == 0) concerned->push_back(sides.back().peer);
  }
  std::ranges::sort(*concerned);

  try {
    fabric_->health->check();
    fabric_->health->enter(sides.back().message.call, std::move(concerned));
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (Side& side : sides) {
      sends.push_back({side.peer, Buffer::of_bytes(&side.message.call, sizeof(Call))});
      // A peer that both sends and receives also tells of its send first, which is our receive.
      receives.insert(receives.begin(), {side.peer, Buffer::of_bytes(&side.of_peer, sizeof(Call))});
    }
    fabric_->link->exchange(sends, receives, tag_ + 1);
    sends.clear();
    receives.clear();
    for (const auto& [message, peer, of_peer] : sides) {
      check_message(message.call, of_peer);
      if (message.buffer.count > 0)
        (message.call.operation == Operation::Send ? sends : receives).push_back({peer, message.buffer});
    }
    fabric_->link->exchange(sends, receives, tag_ + 1);
    fabric_->health->leave();
  } catch (...) {
    abandon();
  }
}

void Group::check_message(const Call& own, const Call& of_peer) const {
  Call expected = own;
  expected.operation = own.operation == Operation::Send ? Operation::Receive : Operation::Send;
  expected.root = rank_;
  expected.on_gpu = of_peer.on_gpu;
  if (of_peer == expected) return;
  const std::string text = "a send must meet a receive of the same shape and type. To do both, use send_receive():" +
                           list_by_rank({fabric_->rank, members()[own.root]}, {own.describe(), of_peer.describe()});
  throw JobError(fabric_->health->raise({Alarm::Kind::Mismatch, fabric_->rank, text}).message);
}

}  // namespace lockstep::detail
