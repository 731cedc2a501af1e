#include <lockstep/handlers/checkpoint/draft.h>

#include <cstdio>
#include <fstream>

#include <lockstep/distributed/job_error.h>
#include <lockstep/formats/json.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

fs::path receipt_path(const fs::path& folder, size_t rank) {
  return rank_folder(folder, rank) / "receipt.json";
}

}  // namespace

void Draft::noting_error(const std::function<void()>& work) {
  try {
    if (!error_) work();
  } catch (const JobError&) {
    throw;
  } catch (...) {
    error_ = message_of();
    files_.clear();
  }
}

void Draft::append(const std::string& part, PartKind kind, int rank, std::string_view bytes) {
  noting_error([&] {
    auto found = files_.find({part, rank});
    if (found == files_.end()) {
      File file{part, kind, rank, OutputFile(part_path(folder_, part, kind, rank))};
      found = files_.emplace(std::pair(part, rank), std::move(file)).first;
    }
    found->second.output.append(bytes);
    found->second.sum.extend(bytes);
  });
}

void Draft::write(const Snapshot& snapshot, int rank) {
  constexpr uint64_t kPiece = uint64_t{1} << 20U;  // Still in the cache when it is summed.
  for (const auto& entry : snapshot.parts) {
    noting_error([&] {
      EncodedSafetensors encoded(entry.second.file);
      for (std::string_view piece; !error_ && !(piece = encoded.next(kPiece)).empty();)
        append(entry.first, entry.second.kind, rank, piece);
    });
  }
}

std::string Draft::close() {
  nlohmann::json files = nlohmann::json::array();
  noting_error([&] {
    for (auto& [key, file] : files_) {
      file.output.commit();
      files.push_back({{"part", file.part},
                       {"kind", file.kind},
                       {"rank", file.rank},
                       {"bytes", file.sum.bytes},
                       {"crc32", file.sum.crc32}});
    }
  });
  files_.clear();
  return json_text(error_ ? nlohmann::json{{"error", *error_}} : nlohmann::json{{"files", files}});
}

/// Nothing may follow its appearance, since rank 0 then renames the folder.
void leave_receipt(const fs::path& folder, int rank, const std::string& receipt) noexcept {
  const fs::path path = receipt_path(folder, rank);
  const fs::path partial = fs::path(path).replace_extension("partial");
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::ofstream file(partial);
  file << receipt;
  file.close();
  if (file) fs::rename(partial, path, ignored);
}

std::optional<std::string> find_receipt(const fs::path& folder, int rank) {
  const fs::path path = receipt_path(folder, rank);
  if (std::error_code ignored; !fs::exists(path, ignored)) return std::nullopt;
  return read_file(path, kMaxManifestBytes);
}

void publish_checkpoint(const fs::path& folder, const fs::path& checkpoint, Manifest manifest,
                        const std::vector<std::string>& receipts) {
  for (size_t writer = 0; writer < receipts.size(); ++writer) {
    const nlohmann::json receipt = nlohmann::json::parse(receipts[writer]);
    if (receipt.contains("error"))
      fail(writer > 0 ? concat("on rank ", writer, ", ") : "", receipt["error"].get<std::string>());
    for (const nlohmann::json& file : receipt.at("files")) {
      Manifest::Part& part = manifest.parts[file.at("part")];
      part.kind = file.at("kind");
      part.files.resize(part.kind == PartKind::Replicated ? 1 : manifest.world_size);
      part.files.at(file.at("rank")) = {file.at("bytes"), file.at("crc32")};
    }
    std::error_code ignored;
    fs::remove(receipt_path(folder, writer), ignored);
  }
  const std::string text = encode_manifest(manifest);
  if (text.size() > kMaxManifestBytes)
    fail("a checkpoint of ", manifest.parts.size(), " parts is past the manifest's size limit");
  write_file(folder / kManifestName, text);
  if (rename(folder.c_str(), checkpoint.c_str()) != 0) fail_with_errno("cannot create ", quote(checkpoint.string()));
  sync_folder(checkpoint.parent_path());
}

}  // namespace lockstep::detail
