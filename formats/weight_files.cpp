#include <lockstep/formats/weight_files.h>

#include <set>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/formats/checkpoint_parts.h>
#include <lockstep/formats/json.h>

namespace lockstep::detail {
namespace {

bool file_starts_with(const std::filesystem::path& path, std::string_view mark) {
  return InputFile(path).first_bytes(mark.size()) == mark;
}

[[noreturn]] void fail_on_pickle(const std::filesystem::path& path) {
  if (path.extension() == ".pt2")
    fail(quote(path.string()), " is an exported model. Load it as a lockstep::ExportedModel");
  fail(quote(path.string()), " is a pickle from torch.save, which only Python can read. Convert it with: python -m ",
       "lockstep_export convert FILE.pth FILE.safetensors");
}

Safetensors read_one(const std::filesystem::path& path) try { return open_safetensors(path); } catch (const Error&) {
  constexpr std::string_view kOldPickle = "\x80\x02\x8a\x0a";
  if (is_zip(path) || file_starts_with(path, kOldPickle)) fail_on_pickle(path);
  throw;
}

/// The file that holds each tensor.
std::map<std::string, std::string> read_index(const std::filesystem::path& path) {
  constexpr uint64_t kMaxIndexBytes = uint64_t{64} << 20U;
  constexpr size_t kMaxIndexDepth = 16;
  const std::string text = read_file(path, kMaxIndexBytes);
  try {
    return parse_json(text, kMaxIndexDepth).at("weight_map");
  } catch (const Error& error) {
    fail(quote(path.string()), " is not an index of safetensors files: ", error.what());
  } catch (const nlohmann::json::exception&) {
    fail(quote(path.string()), " is not an index of safetensors files: it has no 'weight_map' from names to files");
  }
}

TensorMap read_shards(const std::filesystem::path& index) {
  const std::map<std::string, std::string> places = read_index(index);
  std::set<std::string> shards;
  for (const auto& [name, shard] : places) {
    if (std::filesystem::path(shard).filename() != shard)
      fail(quote(index.string()), " names the file ", quote(shard), ", which is outside its folder");
    shards.insert(shard);
  }
  TensorMap tensors;
  for (const std::string& shard : shards) {
    for (auto& [name, tensor] : read_one(index.parent_path() / shard).tensors) {
      if (const auto place = places.find(name); place != places.end() && place->second == shard) tensors[name] = tensor;
    }
  }
  for (const auto& [name, shard] : places) {
    if (!tensors.contains(name))
      fail(quote(index.string()), " puts ", quote(name), " in ", quote(shard), ", which lacks it");
  }
  return tensors;
}

Safetensors read_checkpoint(const std::filesystem::path& checkpoint) {
  const Manifest manifest = read_manifest(checkpoint);
  Safetensors model = open_part(checkpoint, manifest, kModelPart);
  verify_part(checkpoint, manifest, kModelPart);
  return model;
}

}  // namespace

bool is_zip(const std::filesystem::path& path) {
  return file_starts_with(path, "PK\3\4");
}

Safetensors read_weight_files(const std::filesystem::path& path) {
  if (!std::filesystem::is_directory(path))
    return path.extension() == ".json" ? Safetensors{read_shards(path)} : read_one(path);
  if (std::filesystem::exists(path / kManifestName) && std::filesystem::exists(part_path(path, kEnginePart)))
    return read_checkpoint(path);
  for (const char* name :
       {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (std::filesystem::exists(path / name)) return read_weight_files(path / name);
  }
  fail("the folder ", quote(path.string()), " holds neither model.safetensors nor model.safetensors.index.json");
}

}  // namespace lockstep::detail
