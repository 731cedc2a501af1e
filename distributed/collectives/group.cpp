#include <lockstep/distributed/collectives/group.h>

#include <algorithm>

#include <lockstep/core/log.h>
#include <lockstep/core/stream.h>
#include <lockstep/distributed/backends/network.h>
#include <lockstep/distributed/backends/shared_memory.h>
#include <lockstep/distributed/backends/tensor_collectives.h>
#include <lockstep/distributed/backends/two_level.h>
#include <lockstep/distributed/gpu/nccl_link.h>
#include <lockstep/distributed/job_error.h>

namespace lockstep::detail {
namespace {

int index_of(const std::vector<int>& values, int value) {
  return static_cast<int>(std::ranges::find(values, value) - values.begin());
}

std::vector<int> pick(const std::vector<int>& values, const std::vector<int>& indices) {
  std::vector<int> picked;
  picked.reserve(indices.size());
  for (const int index : indices) picked.push_back(values[index]);
  return picked;
}

/// Whether `rank` prints the info lines of a group for which rank 0 cannot.
bool speaks_for(const std::vector<int>& members, int rank) {
  return members.front() == rank && std::ranges::find(members, 0) == members.end();
}

/// The results of collectives are allocated within the call.
bool is_out_of_memory(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const std::bad_alloc&) {
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return true;
  } catch (...) {
    return message_of().find("DefaultCPUAllocator") != std::string::npos;  // It throws a plain c10::Error.
  }
}

}  // namespace

Group::Group(std::shared_ptr<Fabric> fabric, std::vector<int> members, int tag)
    : fabric_(std::move(fabric)),
      members_(std::make_shared<const std::vector<int>>(std::move(members))),
      rank_(index_of(*members_, fabric_->rank)),
      layout_(pick(fabric_->node_of_rank, *members_)),
      collectives_(make_network_collectives(fabric_->link, *members_, rank_, tag)),
      envelopes_(size()),
      envelope_parts_(Partition::of_lengths(std::vector<int64_t>(size(), sizeof(Envelope)))) {
  if (fabric_->shared_memory && layout_.node_count() < size()) add_shared_memory_stage(tag);
  through_host_ = through_host(*collectives_);
}

TensorCollectives& Group::tensor_collectives_for(const Call& call) const {
  return call.on_gpu && fabric_->nccl ? fabric_->nccl->among(*members_) : *through_host_;
}

std::unique_ptr<Collectives> Group::over_network(const std::vector<int>& ranks, int tag) const {
  return make_network_collectives(fabric_->link, pick(*members_, ranks), index_of(ranks, rank_), tag);
}

void Group::add_shared_memory_stage(int tag) {
  SharedRegions regions = share_regions(*over_network(layout_.neighbours_of(rank_), tag), kStageRegionBytes);
  if (const std::string obstacle = agree_on_obstacle(*collectives_, regions.obstacle); !obstacle.empty()) {
    if (rank_ == 0) log::warning("not using shared memory, so ranks on one node communicate more slowly: ", obstacle);
    return;
  }
  uses_shared_memory_ = true;
  const int local_rank = layout_.local_rank_of_rank[rank_];
  auto node =
      make_shared_memory_collectives(fabric_->health, std::move(regions.by_rank), local_rank, fabric_->has_own_core);
  if (layout_.node_count() == 1) {
    collectives_ = std::move(node);
    return;
  }
  std::vector<int> leaders;
  leaders.reserve(layout_.ranks_of_node.size());
  for (const auto& ranks : layout_.ranks_of_node) leaders.push_back(ranks.front());
  collectives_ = make_two_level_collectives(
      {std::move(collectives_), std::move(node), local_rank == 0 ? over_network(leaders, tag) : nullptr}, layout_);
}

bool Group::in_scope(Scope scope, int rank) const {
  return scope == Scope::EveryRank || (scope == Scope::RankZero ? rank : layout_.local_rank_of_rank[rank]) == 0;
}

void Group::enter(const Call& call, const Buffer& attachment) {
  fabric_->health->check();
  if (fabric_->link) set_leads_group(speaks_for(*members_, fabric_->rank));
  Envelope& own = envelopes_[rank_];
  own.call = call;
  own.call.sequence = ++sequence_;
  attachment.copy_to(own.attachment.data());
  fabric_->health->enter(own.call, members_);
  collectives_->all_gather(Buffer::of_bytes(envelopes_.data(), envelope_parts_.total()), envelope_parts_);
  for (const Envelope& envelope : envelopes_) {
    if (envelope.call != own.call) report_mismatch();
  }
}

void Group::report_mismatch() const {
  std::vector<std::string> calls;
  calls.reserve(envelopes_.size());
  for (const Envelope& envelope : envelopes_) calls.push_back(envelope.call.describe());
  const std::string text = concat("the ranks disagree at collective ", sequence_,
                                  ". All must make the same calls, in the same order, with the same shapes and types:",
                                  list_by_rank(*members_, calls));
  throw JobError(fabric_->health->raise({Alarm::Kind::Mismatch, fabric_->rank, text}).message);
}

void Group::abandon() const {
  const Alarm::Kind kind = is_out_of_memory(std::current_exception()) ? Alarm::Kind::Threw : Alarm::Kind::Transport;
  throw JobError(fabric_->health->raise({kind, fabric_->rank, message_of()}).message);
}

void Group::await(c10::Device device) const {
  if (device.is_cpu()) return;
  StreamEvent(device).wait();
  fabric_->health->check();  // Aborted work ends too.
}

void Group::barrier(const Call& call) {
  checked_call(call, {}, [](Collectives& /*ranks*/) {});
}

void Group::all_reduce(const Call& call, const Buffer& buffer) {
  const Reduction reduction{call.reduce_op, size()};
  if (buffer.bytes() > kAttachmentBytes) {
    checked_call(call, {}, [&](Collectives& ranks) { ranks.all_reduce(buffer, reduction); });
    return;
  }
  checked_call(call, buffer, [&](Collectives& /*ranks*/) {
    std::vector<const std::byte*> sources(size());
    for (int rank = 0; rank < size(); ++rank) sources[rank] = attachment_of(rank);
    reduce_into(buffer, sources, reduction);
  });
}

void Group::broadcast(const Call& call, const Buffer& buffer) {
  if (buffer.bytes() > kAttachmentBytes) {
    checked_call(call, {}, [&](Collectives& ranks) { ranks.broadcast(buffer, call.root); });
  } else {
    checked_call(call, buffer, [&](Collectives& /*ranks*/) { buffer.copy_from(attachment_of(call.root)); });
  }
}

std::vector<std::string> Group::all_gather(const Call& call, std::string_view own) {
  struct Opening {
    int64_t length;
    std::array<char, kAttachmentBytes - sizeof(int64_t)> start;
  };
  Opening opening{.length = std::ssize(own)};
  own.copy(opening.start.data(), opening.start.size());

  std::vector<std::string> texts(size());
  checked_call(call, Buffer::of_bytes(&opening, sizeof(opening)), [&](Collectives& ranks) {
    std::vector<int64_t> remainders;
    for (int rank = 0; rank < size(); ++rank) {
      const auto received = attached_value<Opening>(rank);
      texts[rank].assign(received.start.data(), std::min<size_t>(received.length, received.start.size()));
      remainders.push_back(received.length - std::ssize(texts[rank]));
    }
    const Partition parts = Partition::of_lengths(remainders);
    if (parts.total() == 0) return;
    std::string rest(parts.total(), '\0');
    own.copy(rest.data() + parts.start(rank_), parts.length(rank_), texts[rank_].size());
    ranks.all_gather(Buffer::of_bytes(rest.data(), rest.size()), parts);
    for (int rank = 0; rank < size(); ++rank) texts[rank].append(rest, parts.start(rank), parts.length(rank));
  });
  return texts;
}

std::shared_ptr<Group> Group::split(const Call& call, int color, int key) {
  struct Choice {
    int color;
    int key;
    int next_tag;
  };
  Choice own{color, key, fabric_->next_tag};
  std::shared_ptr<Group> group;
  checked_call(call, Buffer::of_bytes(&own, sizeof(own)), [&](Collectives& /*ranks*/) {
    std::vector<int> ranks;
    int tag = 0;
    for (int rank = 0; rank < size(); ++rank) {
      const auto choice = attached_value<Choice>(rank);
      tag = std::max(tag, choice.next_tag);
      if (choice.color == color) ranks.push_back(rank);
    }
    fabric_->next_tag = tag + 1;
    std::ranges::stable_sort(ranks, {}, [&](int rank) { return attached_value<Choice>(rank).key; });
    if (color < 0) return;
    group = std::make_shared<Group>(fabric_, pick(*members_, ranks), tag);
    if (fabric_->link) set_leads_group(speaks_for(group->members(), fabric_->rank));
  });
  return group;
}

SharedRegions Group::share(const Call& call, size_t bytes) {
  SharedRegions regions;
  checked_call(call, {}, [&](Collectives& ranks) {
    if (uses_shared_memory_ && layout_.node_count() == 1) regions = share_regions(ranks, bytes);
  });
  return regions;
}

}  // namespace lockstep::detail
