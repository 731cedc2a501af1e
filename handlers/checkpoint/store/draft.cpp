#include <lockstep/handlers/checkpoint/store/draft.h>

#include <algorithm>
#include <fstream>

#include <ATen/ops/from_blob.h>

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
    const std::tuple key(part, kind, rank);
    if (!files_.contains(key)) files_.emplace(key, File{OutputFile(part_path(folder_, part, kind, rank))});
    files_.at(key).output.append(bytes);
    files_.at(key).sum.extend(bytes);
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

void Draft::gather(const World& world, const std::string& name, const Snapshot::Part& part, int root) {
  constexpr uint64_t kRoundBytes = uint64_t{16} << 20U;
  constexpr uint64_t kLeastPiece = uint64_t{64} << 10U;
  const int senders = part.kind == PartKind::Replicated ? 1 : world.size();
  const uint64_t piece_bytes = std::max(kRoundBytes / senders, kLeastPiece);
  const uint64_t own_bytes = world.rank() < senders ? piece_bytes : 0;
  const World ranks = world.labelled("a part of the checkpoint");
  EncodedSafetensors encoded(part.file);
  const uint64_t longest = ranks.all_reduce(encoded.size(), ReduceOp::Max);
  std::string own;
  for (uint64_t sent = 0; sent < longest; sent += piece_bytes) {
    own.clear();
    for (std::string_view next; own.size() < own_bytes && !(next = encoded.next(own_bytes - own.size())).empty();)
      own += next;
    const std::vector<at::Tensor> pieces = ranks.gather(at::from_blob(own.data(), {std::ssize(own)}, at::kByte), root);
    for (int rank = 0; rank < senders && !pieces.empty(); ++rank)
      append(name, part.kind, rank, {static_cast<const char*>(pieces[rank].const_data_ptr()), pieces[rank].nbytes()});
  }
}

std::string Draft::close() {
  nlohmann::json files = nlohmann::json::array();
  noting_error([&] {
    for (auto& [key, file] : files_) {
      file.output.commit();
      const auto& [part, kind, rank] = key;
      files.push_back(
          {{"part", part}, {"kind", kind}, {"rank", rank}, {"bytes", file.sum.bytes}, {"crc32", file.sum.crc32}});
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

std::vector<std::string> collect_receipts(const fs::path& folder, std::string own, int writers,
                                          const std::shared_future<std::vector<std::string>>& handed_over) {
  std::vector<std::string> receipts{std::move(own)};
  for (auto pause = std::chrono::milliseconds(1); std::cmp_less(receipts.size(), writers);) {
    const size_t rank = receipts.size();
    if (std::error_code ignored; fs::exists(receipt_path(folder, rank), ignored)) {
      receipts.push_back(read_file(receipt_path(folder, rank), kMaxManifestBytes));
    } else if (handed_over.wait_for(pause) == std::future_status::ready) {
      if (handed_over.get().empty()) fail("rank ", rank, " did not finish its share");
      receipts.push_back(handed_over.get().at(rank));
    } else {
      pause = std::min(2 * pause, std::chrono::milliseconds(200));
    }
  }
  return receipts;
}

void write_manifest(const fs::path& folder, Manifest manifest, const std::vector<std::string>& receipts) {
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
}

}  // namespace lockstep::detail
