#include <iostream>

#include <lockstep/core/exit_status.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/formats/checkpoint_parts.h>
#include <lockstep/formats/omitted_weights.h>
#include <lockstep/formats/weight_files.h>
#include <lockstep/launch/commands.h>
#include <lockstep/launch/tool_arguments.h>
#include <lockstep/models/summary.h>

namespace lockstep::launch {
namespace {

namespace fs = std::filesystem;
using detail::concat;

std::string summarise(const at::Tensor& tensor) {
  if (tensor.dim() == 0 && tensor.scalar_type() == at::kLong) return concat(tensor.item<int64_t>());
  if (tensor.dim() == 0 && tensor.scalar_type() == at::kDouble) return concat(tensor.item<double>());
  return detail::describe(tensor);
}

/// Whether its file still has it.
bool can_read(const at::Tensor& omitted) try {
  detail::HeldStorages().add(omitted);
  return true;
} catch (const Error&) {
  return false;
}

void list_contents(const Safetensors& part) {
  constexpr size_t kLongestText = 200;
  const detail::OmittedWeights omitted = detail::omitted_from(part);
  const Safetensors contents = detail::completed(part);
  for (const auto& [name, tensor] : contents.tensors) {
    std::cout << "    " << printable(name) << "  " << summarise(tensor);
    if (omitted.contains(name)) {
      std::cout << (can_read(tensor) ? ", left in " : ", left out, and no longer in ")
                << quote(omitted.at(name).file.string());
    }
    std::cout << '\n';
  }
  for (const auto& [name, text] : contents.metadata) {
    std::cout << "    " << printable(name) << "  " << quote(text.substr(0, kLongestText))
              << (text.size() > kLongestText ? "..." : "") << '\n';
  }
}

/// Returns whether the checkpoint is whole.
bool report(const fs::path& checkpoint, bool with_contents) {
  try {
    const detail::Manifest manifest = detail::verify_checkpoint(checkpoint);
    std::cout << printable(checkpoint.string()) << ": ok, iteration " << manifest.iteration << ", epoch "
              << manifest.epoch << (manifest.score ? concat(", score ", *manifest.score) : "") << ", format "
              << manifest.format << ", from " << manifest.world_size << " ranks of Lockstep "
              << printable(manifest.written_by) << '\n';
    if (!manifest.exact_terms.empty()) std::cout << "  exact, with " << printable(manifest.exact_terms) << '\n';
    if (!manifest.fingerprint.empty()) std::cout << "  fingerprint " << printable(manifest.fingerprint) << '\n';
    for (const auto& [name, part] : with_contents ? manifest.parts : decltype(manifest.parts)()) {
      uint64_t bytes = 0;
      for (const detail::FileSum& file : part.files) bytes += file.bytes;
      constexpr std::array kKinds{"", ", sharded", ", per rank, of which rank 0 has"};
      std::cout << "  " << name << ", " << bytes << " bytes" << kKinds.at(static_cast<size_t>(part.kind)) << '\n';
      list_contents(detail::open_part(checkpoint, manifest, name));
    }
    return true;
  } catch (const detail::NewerFormatError& error) {
    std::cout << error.what() << '\n';
  } catch (const Error& error) {
    std::cout << printable(checkpoint.string()) << ": damaged: " << error.what() << '\n';
  }
  return false;
}

}  // namespace

int inspect(int argc, const char* const* argv) {
  CLI::App app("Lists and verifies a checkpoint, a folder of checkpoints, a safetensors file or an exported model.",
               "lockstep inspect");
  fs::path path;
  std::optional<int64_t> ranks;
  app.add_option("PATH", path)->required();
  app.add_option("--ranks", ranks, "For a model: the memory on each of so many ranks, for each choice of sharding")
      ->check(CLI::Range(1, 1 << 20));
  if (const auto status = parse_command(app, argc, argv)) return *status;

  const bool is_model = !fs::is_directory(path) && (path.extension() == ".pt2" || detail::is_zip(path));
  if (is_model) return detail::summarise_model(path, ranks, std::cout) ? kExitSuccess : kExitFailure;
  if (ranks) detail::fail("--ranks is for an exported model, which ", quote(path.string()), " is not");
  if (path.filename() == detail::kManifestName) path = fs::absolute(path).parent_path();
  if (!fs::is_directory(path)) {
    list_contents(detail::open_safetensors(path));
    return kExitSuccess;
  }
  const std::vector<fs::path> checkpoints = checkpoints_at(path);
  bool all_whole = true;
  for (const fs::path& checkpoint : checkpoints)
    all_whole = report(checkpoint, &checkpoint == checkpoints.data()) && all_whole;
  return all_whole ? kExitSuccess : kExitFailure;
}

}  // namespace lockstep::launch
