#pragma once

#include <array>
#include <optional>
#include <vector>

#include <lockstep/distributed/backends/butterfly.h>
#include <lockstep/distributed/collectives/call.h>

namespace lockstep::detail {

/// A value that travels with a call, so that checking the call costs it nothing.
struct Attachment {
  static constexpr int64_t kMostBytes = 160;

  Buffer value;

  /// With it, `value` becomes the merger of all ranks'. Without it, each rank gets the value of every other, which
  /// between nodes is a second exchange.
  Merge merge;

  Attachment() = default;
  Attachment(const Buffer& bytes, Merge how = {}) : value(bytes), merge(how) {}  // NOLINT(google-explicit-constructor)
};

/// A Merge of values of a type that has `void take_in(const Value& higher)`.
template <class Value>
void merge_as(std::byte* lower, const std::byte* higher) {
  reinterpret_cast<Value*>(lower)->take_in(*reinterpret_cast<const Value*>(higher));
}

/// Attaches such a value, which becomes the merger of all ranks'.
template <class Value>
Attachment merging(Value& value) {
  static_assert(sizeof(Value) <= Attachment::kMostBytes && std::is_trivially_copyable_v<Value>);
  static constexpr auto kMerge = &merge_as<Value>;
  return {Buffer::of_bytes(&value, sizeof(value)), kMerge};
}

/// The exchange that precedes a collective, in which the ranks wait for each other and compare their calls.
class Gate {
 public:
  /// The way between nodes: one rank of each speaks for it. Without shared memory, every rank is such a speaker.
  struct Levels {
    Collectives* node = nullptr;  ///< Of this node's ranks, whose first is the speaker.
    Peers speakers;
  };

  /// Without `levels`, all ranks exchange with all, and values are merged in rank order.
  Gate(Collectives& everyone, std::optional<Levels> levels);

  struct Passage {
    bool calls_agree;
    bool announcements_agree;
  };

  /// `announcement` is any number, in which the ranks may differ.
  Passage pass(const Call& call, const Attachment& attachment, uint64_t announcement);

  // Of the latest passage. The calls are known if they disagreed, and the attachments if they were not merged.

  [[nodiscard]] const Call& call_of(int rank) const { return envelopes_[rank].call; }
  [[nodiscard]] const std::byte* attachment_of(int rank) const { return envelopes_[rank].attachment.data(); }

 private:
  struct Envelope {
    Call call;
    uint64_t announcement = 0;
    int32_t attached_bytes = 0;
    bool is_merged = false;
    Passage so_far{true, true};
    alignas(double) std::array<std::byte, Attachment::kMostBytes> attachment{};

    void take_in(const Envelope& higher, const Envelope& own, Merge merge);
  };

  static void gather(Collectives& ranks, const Envelope& own, std::vector<Envelope>& envelopes);
  static Envelope merged(const std::vector<Envelope>& envelopes, const Envelope& own, Merge merge);
  Envelope merge_by_levels(const Levels& levels, const Envelope& own, Merge merge);

  Collectives& everyone_;
  std::optional<Levels> levels_;
  std::vector<Envelope> envelopes_;
  std::vector<Envelope> in_node_;
};

}  // namespace lockstep::detail
