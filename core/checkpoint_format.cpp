#include <lockstep/core/checkpoint_format.h>

#include <algorithm>
#include <cctype>
#include <iomanip>

#include <zlib.h>

#include <lockstep/core/file.h>
#include <lockstep/core/json.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::string_view kKind = "lockstep checkpoint";
constexpr size_t kMaxManifestNesting = 8;

uint32_t extend_crc(uint32_t crc, std::string_view bytes) {
  return static_cast<uint32_t>(crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

int64_t count_in(const json& object, const char* key, uint64_t most = INT64_MAX) {
  const auto found = object.find(key);
  if (found == object.end() || !found->is_number_unsigned() || found->get<uint64_t>() > most)
    fail("it has no valid ", quote(key));
  return found->get<int64_t>();
}

std::string text_in(const json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : "";
}

uint32_t crc_of_file(const InputFile& file) {
  std::string block(std::min(file.size(), uint64_t{1} << 20U), '\0');
  uint32_t crc = 0;
  for (uint64_t offset = 0; offset < file.size(); offset += block.size()) {
    block.resize(std::min<uint64_t>(block.size(), file.size() - offset));
    file.read(offset, block.data(), block.size());
    crc = extend_crc(crc, block);
  }
  return crc;
}

}  // namespace

bool is_part_name(std::string_view name) {
  constexpr size_t kLongest = 100;
  const auto allowed = [](unsigned char c) {
    return (c < 0x80 && std::isalnum(c) != 0) || c == '_' || c == '-' || c == '.';
  };
  return !name.empty() && name.size() <= kLongest && !name.starts_with('.') && std::ranges::all_of(name, allowed);
}

fs::path part_path(const fs::path& checkpoint, const std::string& name) {
  return checkpoint / (name + ".safetensors");
}

std::string encode_manifest(const Manifest& manifest) {
  json object{{"kind", kKind},
              {"format", manifest.format},
              {"written_by", manifest.written_by},
              {"iteration", manifest.iteration},
              {"epoch", manifest.epoch},
              {"world_size", manifest.world_size},
              {"parts", json::object()}};
  if (manifest.score) object["score"] = *manifest.score;
  if (manifest.lower_is_better) object["lower_is_better"] = true;
  for (const auto& [name, part] : manifest.parts)
    object["parts"][name] = {{"bytes", part.bytes}, {"crc32", part.crc32}};
  object["crc32"] = extend_crc(0, object.dump());
  return object.dump(2) + '\n';
}

Manifest decode_manifest(std::string_view text) {
  json object = parse_json(text, kMaxManifestNesting);
  if (text_in(object, "kind") != kKind) fail("it is not the manifest of a Lockstep checkpoint");
  Manifest manifest{.format = count_in(object, "format"), .written_by = text_in(object, "written_by")};
  if (manifest.format > kCheckpointFormat) {
    throw NewerFormatError(concat("it has format ", manifest.format, ", written by Lockstep ",
                                  printable(manifest.written_by), ", and this version reads up to format ",
                                  kCheckpointFormat, ". Use a newer Lockstep"));
  }
  const int64_t crc = count_in(object, "crc32");
  object.erase("crc32");
  if (manifest.format < 1 || crc != extend_crc(0, object.dump())) fail("its own checksum does not match");

  manifest.iteration = count_in(object, "iteration");
  manifest.epoch = count_in(object, "epoch");
  manifest.world_size = count_in(object, "world_size");
  if (object["score"].is_number()) manifest.score = object["score"].get<double>();
  manifest.lower_is_better = object["lower_is_better"] == true;
  if (!object["parts"].is_object()) fail("it has no valid 'parts'");
  for (const auto& [name, part] : object["parts"].items()) {
    if (!is_part_name(name)) fail(quote(name), " is not a valid name for a part");
    manifest.parts[name] = {static_cast<uint64_t>(count_in(part, "bytes")),
                            static_cast<uint32_t>(count_in(part, "crc32", UINT32_MAX))};
  }
  return manifest;
}

Manifest read_manifest(const fs::path& checkpoint) {
  const fs::path path = checkpoint / kManifestName;
  const std::string text = read_file(path, kMaxManifestBytes);
  try {
    return decode_manifest(text);
  } catch (const NewerFormatError& error) {
    throw NewerFormatError(concat("cannot read the checkpoint ", quote(checkpoint.string()), ": ", error.what()));
  } catch (const Error& error) {
    fail(quote(path.string()), " is not valid: ", error.what());
  }
}

Manifest verify_checkpoint(const fs::path& checkpoint) {
  Manifest manifest = read_manifest(checkpoint);
  for (const auto& [name, part] : manifest.parts) {
    const fs::path path = part_path(checkpoint, name);
    const InputFile file(path);
    if (file.size() != part.bytes)
      fail(quote(path.string()), " has ", file.size(), " bytes, but was written with ", part.bytes);
    if (crc_of_file(file) != part.crc32)
      fail(quote(path.string()), " has changed since it was written: its checksum does not match");
  }
  return manifest;
}

void write_checkpoint(const fs::path& checkpoint, Manifest manifest, const std::map<std::string, StateDict>& parts) {
  const fs::path partial = checkpoint.parent_path() / concat(kPartialPrefix, checkpoint.filename().string());
  try {
    for (const auto& [name, state] : parts) {
      const EncodedSafetensors encoded(state.contents());
      Manifest::Part& part = manifest.parts[name];
      for (const std::string_view piece : encoded.pieces())
        part = {part.bytes + piece.size(), extend_crc(part.crc32, piece)};
      write_pieces(part_path(partial, name), encoded.pieces());
    }
    const std::string text = encode_manifest(manifest);
    if (text.size() > kMaxManifestBytes)
      fail("a checkpoint of ", parts.size(), " parts is past the manifest's size limit");
    write_file(partial / kManifestName, text);
    if (rename(partial.c_str(), checkpoint.c_str()) != 0) fail_with_errno("cannot create ", quote(checkpoint.string()));
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    throw;
  }
  sync_folder(checkpoint.parent_path());
}

std::string checkpoint_name(int64_t serial, int64_t iteration) {
  return concat("checkpoint-", std::setfill('0'), std::setw(6), serial, "-iteration-", iteration);
}

std::vector<CheckpointEntry> list_checkpoints(const fs::path& folder) {
  std::vector<CheckpointEntry> entries;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    const std::vector<std::string> words = split(name, '-');
    if (words.size() != 4) continue;
    const auto serial = parse_integer(words[1]);
    const auto iteration = parse_integer(words[3]);
    if (serial && iteration && name == checkpoint_name(*serial, *iteration)) entries.push_back({entry.path(), *serial});
  }
  if (error && error != std::errc::no_such_file_or_directory)
    fail("cannot list ", quote(folder.string()), ": ", error.message());
  std::ranges::sort(entries, std::greater(), &CheckpointEntry::serial);
  return entries;
}

}  // namespace lockstep::detail
