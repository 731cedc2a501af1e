#include <iostream>

#include <lockstep/core/checkpoint_format.h>
#include <lockstep/core/exit_status.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/core/weight_files.h>
#include <lockstep/launch/commands.h>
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

void list_contents(const fs::path& file) {
  constexpr size_t kLongestText = 200;
  const Safetensors contents = load_safetensors(file);
  for (const auto& [name, tensor] : contents.tensors) {
    std::cout << "    " << printable(name) << "  " << summarise(tensor) << '\n';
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
    for (const auto& [name, part] : with_contents ? manifest.parts : decltype(manifest.parts)()) {
      std::cout << "  " << name << ", " << part.bytes << " bytes\n";
      list_contents(detail::part_path(checkpoint, name));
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
  const std::string_view argument = argc == 2 ? argv[1] : "";
  if (const bool wants_help = argument == "--help" || argument == "-h"; wants_help || argument.empty()) {
    (wants_help ? std::cout : std::cerr) << "Usage: lockstep inspect PATH\n\nLists and verifies a checkpoint, a folder "
                                            "of checkpoints, a safetensors file or an exported model.\n";
    return wants_help ? kExitSuccess : kExitUsage;
  }

  fs::path path = argument;
  if (path.filename() == detail::kManifestName) path = fs::absolute(path).parent_path();
  if (!fs::is_directory(path)) {
    if (path.extension() == ".pt2" || detail::is_zip(path))
      return detail::summarise_model(path, std::cout) ? kExitSuccess : kExitFailure;
    list_contents(path);
    return kExitSuccess;
  }
  if (fs::exists(path / detail::kManifestName) || fs::exists(detail::part_path(path, detail::kEnginePart))) {
    return report(path, true) ? kExitSuccess : kExitFailure;
  }

  std::vector<detail::CheckpointEntry> entries = detail::list_checkpoints(path);
  if (entries.empty()) entries = detail::list_checkpoints(path / "checkpoints");
  if (entries.empty()) detail::fail(quote(path.string()), " is not a checkpoint, and holds none");
  bool all_whole = true;
  for (const auto& entry : entries) all_whole = report(entry.path, &entry == entries.data()) && all_whole;
  return all_whole ? kExitSuccess : kExitFailure;
}

}  // namespace lockstep::launch
