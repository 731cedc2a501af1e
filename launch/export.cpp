#include <lockstep/formats/checkpoint_parts.h>
#include <lockstep/formats/omitted_weights.h>
#include <lockstep/launch/commands.h>
#include <lockstep/launch/tool_arguments.h>

namespace lockstep::launch {

int export_part(int argc, const char* const* argv) {
  CLI::App app("Writes a checkpoint's model as one safetensors file, for Python. It holds one tensor at a time.",
               "lockstep export");
  std::filesystem::path source;
  std::filesystem::path out;
  std::string part = detail::kModelPart;
  std::vector<std::filesystem::path> copies;
  bool replaces = false;
  app.add_option("CHECKPOINT", source, "A checkpoint, or a folder of them for the newest")->required();
  app.add_option("FILE", out, "Where to write. By default PART.safetensors, in the current folder");
  app.add_option("--part", part, "Another part than the model, such as 'optimizer'");
  app.add_option("--frozen-from", copies, "A file with the frozen weights, if theirs has moved. It may be repeated")
      ->allow_extra_args(false);
  app.add_flag("--force", replaces, "Replace FILE if it exists");
  if (const auto status = parse_command(app, argc, argv)) return *status;

  const std::filesystem::path checkpoint = checkpoints_at(source).front();
  const detail::Manifest manifest = detail::verify_checkpoint(checkpoint);
  const Safetensors contents = detail::without_non_persistent_buffers(
      detail::completed(detail::open_part(checkpoint, manifest, part), {.files = copies}));
  if (manifest.parts.at(part).kind == detail::PartKind::PerRank) {
    detail::fail("each rank saved its own ", quote(part), ". They are plain safetensors files, such as ",
                 quote(detail::part_path(checkpoint, part, detail::PartKind::PerRank).string()));
  }
  if (out.empty()) out = part + ".safetensors";
  if (exists(out) && !replaces) detail::fail(quote(out.string()), " exists. Name another file, or pass --force");
  save_safetensors(out, contents);
  std::cout << "Wrote " << quote(out.string()) << ", from " << quote(checkpoint.string()) << '\n';
  return kExitSuccess;
}

}  // namespace lockstep::launch
