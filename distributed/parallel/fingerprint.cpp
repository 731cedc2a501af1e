#include <lockstep/distributed/parallel/fingerprint.h>

#include <algorithm>
#include <iomanip>

#include <lockstep/core/error.h>
#include <lockstep/formats/mapped_weights.h>

namespace lockstep::detail {
namespace {

constexpr int kFingerprintLength = 8;

}  // namespace

std::string fingerprint_of(const TensorMap& tensors) {
  return concat(std::hex, std::setfill('0'), std::setw(kFingerprintLength), crc32_of(tensors));
}

void compare_fingerprints(const World& world, const std::vector<NamedTensor>& tensors) {
  if (world.size() == 1) return;
  std::string own;
  for (const auto& [name, tensor] : tensors) own += fingerprint_of({{name, tensor}});
  const std::vector<std::string> all = world.labelled("the replicas' fingerprints").all_gather(own);
  if (std::ranges::count(all, own) == world.size()) return;

  const auto usual =
      std::ranges::max_element(all, {}, [&](const std::string& one) { return std::ranges::count(all, one); });
  std::vector<int> drifted;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (all[rank] != *usual) drifted.push_back(rank);
  }
  const auto place = std::ranges::mismatch(*usual, all[drifted.front()]).in1 - usual->begin();
  fail("the parameters on ", name_ranks(drifted), " have drifted from those on rank ", usual - all.begin(), ", first ",
       quote(tensors.at(place / kFingerprintLength).name),
       ". Look for code that changes them on some ranks only, or for faulty hardware, and resume from a checkpoint");
}

}  // namespace lockstep::detail
