#include <lockstep/formats/checkpoint_format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <iomanip>

#include <zlib.h>

#include <lockstep/core/file.h>
#include <lockstep/formats/json.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::string_view kKind = "lockstep checkpoint";
constexpr size_t kMaxManifestNesting = 8;
constexpr auto kPartKinds = std::to_array<std::string_view>({"replicated", "sharded", "per_rank"});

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

json encode_part(const Manifest::Part& part) {
  json files = json::array();
  for (const FileSum& file : part.files) files.push_back({{"bytes", file.bytes}, {"crc32", file.crc32}});
  if (part.kind == PartKind::Replicated) return files.at(0);
  return {{"kind", to_string(part.kind)}, {"ranks", files}};
}

Manifest::Part decode_part(const std::string& name, const json& object, int64_t ranks) {
  const auto decode_file = [](const json& file) {
    return FileSum{static_cast<uint64_t>(count_in(file, "bytes")),
                   static_cast<uint32_t>(count_in(file, "crc32", UINT32_MAX))};
  };
  if (!object.contains("kind")) return {PartKind::Replicated, {decode_file(object)}};
  Manifest::Part part{static_cast<PartKind>(index_of_choice("kind of part", text_in(object, "kind"), kPartKinds))};
  const json files = object.value("ranks", json());
  if (part.kind == PartKind::Replicated || !files.is_array() || files.empty() || std::ssize(files) != ranks)
    fail("its part ", quote(name), " does not have a file for each rank");
  std::ranges::transform(files, std::back_inserter(part.files), decode_file);
  return part;
}

void verify_file(const fs::path& path, const FileSum& written) {
  const InputFile file(path);
  if (file.size() != written.bytes)
    fail(quote(path.string()), " has ", file.size(), " bytes, but was written with ", written.bytes);
  if (crc_of_file(file) != written.crc32)
    fail(quote(path.string()), " has changed since it was written: its checksum does not match");
}

}  // namespace

void FileSum::extend(std::string_view piece) {
  bytes += piece.size();
  if (!piece.empty()) crc32 = extend_crc(crc32, piece);
}

std::string_view to_string(PartKind kind) {
  return kPartKinds.at(static_cast<size_t>(kind));
}

bool is_part_name(std::string_view name) {
  constexpr size_t kLongest = 100;
  const auto allowed = [](unsigned char c) {
    return (c < 0x80 && std::isalnum(c) != 0) || c == '_' || c == '-' || c == '.';
  };
  return !name.empty() && name.size() <= kLongest && !name.starts_with('.') && std::ranges::all_of(name, allowed);
}

fs::path rank_folder(const fs::path& checkpoint, size_t rank) {
  return checkpoint / concat("rank-", rank);
}

fs::path part_path(const fs::path& checkpoint, const std::string& name, PartKind kind, size_t rank) {
  return (kind == PartKind::Replicated ? checkpoint : rank_folder(checkpoint, rank)) / (name + ".safetensors");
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
  if (!manifest.exact_terms.empty()) object["exact"] = manifest.exact_terms;
  if (!manifest.fingerprint.empty()) object["fingerprint"] = manifest.fingerprint;
  for (const auto& [name, part] : manifest.parts) object["parts"][name] = encode_part(part);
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
  manifest.exact_terms = text_in(object, "exact");
  manifest.fingerprint = text_in(object, "fingerprint");
  manifest.world_size = count_in(object, "world_size");
  if (object["score"].is_number()) manifest.score = object["score"].get<double>();
  manifest.lower_is_better = object["lower_is_better"] == true;
  if (!object["parts"].is_object()) fail("it has no valid 'parts'");
  for (const auto& [name, part] : object["parts"].items()) {
    if (!is_part_name(name)) fail(quote(name), " is not a valid name for a part");
    manifest.parts[name] = decode_part(name, part, manifest.world_size);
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

void verify_part(const fs::path& checkpoint, const Manifest& manifest, const std::string& name, size_t reader,
                 size_t readers) {
  const Manifest::Part& part = manifest.parts.at(name);
  for (size_t rank = reader; rank < part.files.size(); rank += readers)
    verify_file(part_path(checkpoint, name, part.kind, rank), part.files[rank]);
}

Manifest verify_checkpoint(const fs::path& checkpoint, size_t reader, size_t readers) {
  Manifest manifest = read_manifest(checkpoint);
  for (const auto& [name, part] : manifest.parts) verify_part(checkpoint, manifest, name, reader, readers);
  return manifest;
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
