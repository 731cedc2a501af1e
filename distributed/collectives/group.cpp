#include <lockstep/distributed/collectives/group.h>

#include <algorithm>
#include <array>

#include <lockstep/core/log.h>
#include <lockstep/core/stream.h>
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
      tag_(tag),
      layout_(pick(fabric_->node_of_rank, *members_)),
      network_(over_network(all_ranks(size()))),
      collectives_(network_.get()) {
  if (fabric_->shared_memory && layout_.node_count() < size()) add_shared_memory_stage();
  gate_.emplace(*collectives_, gate_levels());
  through_host_ = through_host(*collectives_);
}

TensorCollectives& Group::tensor_collectives_for(const Call& call) const {
  return call.on_gpu && fabric_->nccl ? fabric_->nccl->among(*members_) : *through_host_;
}

Peers Group::peers_among(const std::vector<int>& ranks) const {
  return {fabric_->link, pick(*members_, ranks), index_of(ranks, rank_), tag_};
}

std::unique_ptr<DirectCollectives> Group::over_network(const std::vector<int>& ranks) const {
  return fabric_->rank_ordered ? std::make_unique<DirectCollectives>(peers_among(ranks))
                               : make_native_collectives(peers_among(ranks));
}

void Group::add_shared_memory_stage() {
  DirectCollectives neighbours(peers_among(layout_.neighbours_of(rank_)));
  SharedRegions regions = share_regions(neighbours, kStageRegionBytes);
  if (const std::string obstacle = agree_on_obstacle(peers_among(all_ranks(size())), regions.obstacle);
      !obstacle.empty()) {
    if (rank_ == 0) log::warning("not using shared memory, so ranks on one node communicate more slowly: ", obstacle);
    return;
  }
  node_ = make_shared_memory_collectives(fabric_->health, std::move(regions.by_rank), neighbours.rank(),
                                         fabric_->has_own_core);
  collectives_ = node_.get();
  if (layout_.node_count() == 1) return;
  two_level_ = make_two_level_collectives(*network_, *node_, layout_,
                                          [this](const std::vector<int>& ranks) { return over_network(ranks); });
  collectives_ = two_level_.get();
}

std::optional<Gate::Levels> Group::gate_levels() const {
  if (fabric_->rank_ordered || collectives_ == node_.get() || size() == 1) return std::nullopt;
  if (!node_) return Gate::Levels{.speakers = peers_among(all_ranks(size()))};
  std::vector<int> speakers;
  speakers.reserve(layout_.ranks_of_node.size());
  for (const auto& ranks : layout_.ranks_of_node) speakers.push_back(ranks.front());
  return Gate::Levels{node_.get(), peers_among(speakers)};
}

bool Group::in_scope(Scope scope, int rank) const {
  return scope == Scope::EveryRank || (scope == Scope::RankZero ? rank : layout_.local_rank_of_rank[rank]) == 0;
}

Call Group::begin(Call call) {
  fabric_->health->check();
  call.sequence = ++sequence_;
  fabric_->health->enter(call, members_);
  return call;
}

void Group::enter(const Call& call, const Attachment& attachment) {
  Call numbered = begin(call);
  if (fabric_->link) set_leads_group(speaks_for(*members_, fabric_->rank));
  if (cleared_call_ != 0 && attachment.value.count == 0 && cleared_call_ == call.hash()) {
    cleared_call_ = 0;
    return;
  }
  const uint64_t announcement = std::exchange(announcement_, 0);
  Gate::Passage passage{};
  while (!(passage = gate_->pass(numbered, attachment, announcement)).calls_agree) {
    const std::vector<Call> requests = requests_at_gate();
    if (requests.empty()) report_mismatch();
    for (const Call& request : requests) request_handler->serve(*this, request, {});
    numbered = begin(call);
  }
  if (!passage.announcements_agree || announcement != 0) cleared_call_ = passage.announcements_agree ? announcement : 0;
  if (request_handler) request_handler->note_meeting();
}

std::vector<Call> Group::requests_at_gate() const {
  if (!request_handler) return {};
  std::vector<Call> calls(size());
  for (int rank = 0; rank < size(); ++rank) calls[rank] = gate_->call_of(rank);
  return request_handler->choose(calls);
}

void Group::request(const Call& call, const at::Tensor& own) {
  try {
    for (bool is_served = false; !is_served;) {
      const Call numbered = begin(call);
      const bool is_unanimous = gate_->pass(numbered, {}, 0).calls_agree;
      for (const Call& request : is_unanimous ? std::vector{numbered} : requests_at_gate()) {
        request_handler->serve(*this, request, request == numbered ? own : at::Tensor());
        is_served = is_served || request == numbered;
      }
    }
    fabric_->health->leave();
  } catch (...) {
    abandon();
  }
}

void Group::report_mismatch() const {
  std::vector<std::string> calls(size());
  for (int rank = 0; rank < size(); ++rank) calls[rank] = gate_->call_of(rank).describe();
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
  if (buffer.bytes() > Attachment::kMostBytes) {
    checked_call(call, {}, [&](Collectives& ranks) { ranks.all_reduce(buffer, reduction); });
  } else if (c10::isReducedFloatingType(buffer.type)) {  // A merger would round them at each step.
    checked_call(call, buffer, [&](Collectives& /*ranks*/) {
      std::vector<const std::byte*> sources(size());
      for (int rank = 0; rank < size(); ++rank) sources[rank] = attachment_of(rank);
      reduce_into(buffer, sources, reduction);
    });
  } else {
    const auto merge = [&](std::byte* lower, const std::byte* higher) {
      reduce_into({lower, buffer.count, buffer.type}, std::array<const std::byte*, 2>{lower, higher},
                  {call.reduce_op == ReduceOp::Mean ? ReduceOp::Sum : call.reduce_op});
    };
    checked_call(call, {buffer, merge}, [&](Collectives& /*ranks*/) {
      if (call.reduce_op == ReduceOp::Mean)
        reduce_into(buffer, std::array<const std::byte*, 1>{buffer.data}, reduction);
    });
  }
}

void Group::broadcast(const Call& call, const Buffer& buffer) {
  if (buffer.bytes() > Attachment::kMostBytes) {
    checked_call(call, {}, [&](Collectives& ranks) { ranks.broadcast(buffer, call.root); });
    return;
  }
  std::array<std::byte, Attachment::kMostBytes> bytes{};
  if (rank_ == call.root) buffer.copy_to(bytes.data());
  const auto merge = [&](std::byte* lower, const std::byte* higher) {
    std::transform(lower, lower + buffer.bytes(), higher, lower, std::bit_or());
  };
  checked_call(call, {Buffer::of_bytes(bytes.data(), buffer.bytes()), merge}, [&](Collectives& /*ranks*/) {
    if (rank_ != call.root) buffer.copy_from(bytes.data());
  });
}

std::vector<std::string> Group::all_gather(const Call& call, std::string_view own) {
  struct Opening {
    int64_t length;
    std::array<char, Attachment::kMostBytes - sizeof(int64_t)> start;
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
    fabric_->next_tag = tag + Fabric::kTagsOfGroup;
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
    if (node_ && layout_.node_count() == 1) regions = share_regions(ranks, bytes);
  });
  return regions;
}

}  // namespace lockstep::detail
