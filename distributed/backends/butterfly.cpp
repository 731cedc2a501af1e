#include <lockstep/distributed/backends/butterfly.h>

#include <array>
#include <bit>

namespace lockstep::detail {

void merge_over(const Peers& peers, const Buffer& value, Merge merge) {
  const auto size = static_cast<unsigned>(peers.members.size());
  const auto rank = static_cast<unsigned>(peers.rank);
  std::vector<std::byte> landing(value.bytes());
  const Buffer other{landing.data(), value.count, value.type};
  const auto with = [&](unsigned peer, const Buffer& buffer) {
    return std::array{Transfer{peers.members[peer], buffer}};
  };

  // The first ranks pair up, and the second of each pair sits out, which leaves a power of two.
  const unsigned pairs = size - std::bit_floor(size);
  const bool is_paired = rank < 2 * pairs;
  if (is_paired && rank % 2 == 1) {
    peers.link->exchange(with(rank - 1, value), with(rank - 1, other), peers.tag);
    return value.copy_from(other.data);
  }
  if (is_paired) {
    peers.link->exchange({}, with(rank + 1, other), peers.tag);
    merge(value.data, other.data);
  }
  const unsigned place = is_paired ? rank / 2 : rank - pairs;
  for (unsigned distance = 1; distance < size - pairs; distance *= 2) {
    const unsigned partner = place ^ distance;
    const unsigned peer = partner < pairs ? 2 * partner : partner + pairs;
    peers.link->exchange(with(peer, value), with(peer, other), peers.tag);
    if (place < partner) {
      merge(value.data, other.data);
    } else {
      merge(other.data, value.data);
      value.copy_from(other.data);
    }
  }
  if (is_paired) peers.link->exchange(with(rank + 1, value), {}, peers.tag);
}

}  // namespace lockstep::detail
