#include <lockstep/distributed/exact/terms.h>

#include <fstream>
#include <set>

#include <ATen/Version.h>
#include <torch/version.h>

#include <lockstep/core/error.h>
#include <lockstep/core/version.h>
#include <lockstep/distributed/gpu/platform.h>
#include <lockstep/distributed/startup/overrides.h>
#include <lockstep/kernels/kernels.h>

namespace lockstep::detail {
namespace {

/// Such as "AuthenticAMD 25 1 with AVX2". Kernels are chosen by the maker and the caches, not by the vectors alone.
std::string processor_kind() {
  std::set<std::string> wanted{"vendor_id", "cpu family", "model"};
  std::string kind;
  std::ifstream lines("/proc/cpuinfo");
  for (std::string line; !wanted.empty() && std::getline(lines, line);) {
    if (wanted.erase(line.substr(0, line.find('\t'))) > 0) kind += line.substr(line.rfind(' ') + 1) + ' ';
  }
  return kind + "with " + at::get_cpu_capability();
}

}  // namespace

std::string exact_terms_of(const WorldOptions& options, c10::Device device) {
  constexpr int kMostThreads = 1024;
  const ExactMode exact = options.exact.value_or(ExactMode());
  if (exact.piece_size < 1) fail("exact mode needs pieces of 1 sample or more, not ", exact.piece_size);
  if (exact.threads < 1 || exact.threads > kMostThreads)
    fail("exact mode needs 1 to ", kMostThreads, " threads, not ", exact.threads);
  if (options.cuda_autotune)
    fail("exact mode does not go with cuda_autotune, which chooses algorithms by their timing");

  const std::string common = concat("pieces of ", exact.piece_size, ", threads ", exact.threads, ", Lockstep ",
                                    version(), ", LibTorch " TORCH_VERSION ", ");
  if (!device.is_cpu()) {
    return concat(common, gpu_platform()->model(device.index()), ", ", gpu_platform()->version(), ", TF32 ",
                  options.cuda_tf32 ? (*options.cuda_tf32 ? "on" : "off") : "auto");
  }
  return concat(common, printable(processor_kind()), ", operators ", kernels_in_use(),
                Overrides().updates_through_aten ? ", update aten" : "");
}

}  // namespace lockstep::detail
