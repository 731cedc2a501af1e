#include <lockstep/distributed/collectives/gate.h>

namespace lockstep::detail {

/// `merge` suits only the call of this rank's `own` envelope.
void Gate::Envelope::take_in(const Envelope& higher, const Envelope& own, Merge merge) {
  const auto matches = [&](const Envelope& it) {
    return it.so_far.calls_agree && it.call == own.call && it.attached_bytes == own.attached_bytes &&
           it.is_merged == own.is_merged;
  };
  so_far = {matches(*this) && matches(higher),
            so_far.announcements_agree && higher.so_far.announcements_agree && announcement == higher.announcement};
  if (so_far.calls_agree && merge) merge(attachment.data(), higher.attachment.data());
}

Gate::Gate(Collectives& everyone, std::optional<Levels> levels)
    : everyone_(everyone), levels_(std::move(levels)), envelopes_(everyone.size()) {
  if (levels_ && levels_->node != nullptr) in_node_.resize(levels_->node->size());
}

Gate::Passage Gate::pass(const Call& call, const Attachment& attachment, uint64_t announcement) {
  Envelope own{call, announcement, static_cast<int32_t>(attachment.value.bytes()), static_cast<bool>(attachment.merge)};
  attachment.value.copy_to(own.attachment.data());
  if (!levels_) gather(everyone_, own, envelopes_);
  const Envelope all =
      levels_ ? merge_by_levels(*levels_, own, attachment.merge) : merged(envelopes_, own, attachment.merge);
  if (levels_ && (!all.so_far.calls_agree || (own.attached_bytes > 0 && !own.is_merged)))
    gather(everyone_, own, envelopes_);
  if (all.so_far.calls_agree && own.is_merged) attachment.value.copy_from(all.attachment.data());
  return all.so_far;
}

void Gate::gather(Collectives& ranks, const Envelope& own, std::vector<Envelope>& envelopes) {
  envelopes[ranks.rank()] = own;
  const Buffer whole = Buffer::of_bytes(envelopes.data(), envelopes.size() * sizeof(Envelope));
  ranks.all_gather(whole, Partition::even(whole.count, ranks.size()));
}

Gate::Envelope Gate::merged(const std::vector<Envelope>& envelopes, const Envelope& own, Merge merge) {
  Envelope all = envelopes.front();
  for (size_t rank = 1; rank < envelopes.size(); ++rank) all.take_in(envelopes[rank], own, merge);
  return all;
}

Gate::Envelope Gate::merge_by_levels(const Levels& levels, const Envelope& own, Merge merge) {
  Envelope all = own;
  const Buffer value = Buffer::of_bytes(&all, sizeof(all));
  if (levels.node != nullptr) gather(*levels.node, own, in_node_);
  if (levels.node == nullptr || levels.node->rank() == 0) {
    if (levels.node != nullptr) all = merged(in_node_, own, merge);
    merge_over(levels.speakers, value, [&](std::byte* lower, const std::byte* higher) {
      reinterpret_cast<Envelope*>(lower)->take_in(*reinterpret_cast<const Envelope*>(higher), own, merge);
    });
  }
  if (levels.node != nullptr) levels.node->broadcast(value, 0);
  return all;
}

}  // namespace lockstep::detail
