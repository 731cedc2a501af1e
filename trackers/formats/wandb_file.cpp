#include <lockstep/trackers/formats/wandb_file.h>

#include <fstream>

#include <zlib.h>

#include <lockstep/trackers/formats/protobuf.h>

namespace lockstep::detail {
namespace {

constexpr std::string_view kFileHeader(":W&B\xE1\xBE\0", 7);
constexpr uint64_t kBlockSize = 32768;
constexpr uint64_t kChunkHeaderSize = 7;

constexpr char kWhole = 1, kFirst = 2, kMiddle = 3, kLast = 4;

std::string chunk_header(char type, std::string_view payload) {
  const std::string covered = type + std::string(payload);
  const auto checksum =
      static_cast<uint32_t>(crc32_z(0, reinterpret_cast<const Bytef*>(covered.data()), covered.size()));
  return little_endian(checksum) + little_endian(static_cast<uint16_t>(payload.size())) + type;
}

/// The zeros that fill a block whose rest cannot hold a chunk's header.
uint64_t padding_at(uint64_t position) {
  const uint64_t room = kBlockSize - position % kBlockSize;
  return room < kChunkHeaderSize ? room : 0;
}

/// Where the records that are whole and to be kept end.
uint64_t end_of_kept(const std::filesystem::path& path, const std::function<bool(std::string_view)>& keep) {
  std::ifstream file(path, std::ios::binary);
  uint64_t position = 0;
  const auto read = [&](uint64_t count) {
    std::string bytes(count, '\0');
    file.read(bytes.data(), static_cast<std::streamsize>(count));
    position += count;
    return bytes;
  };
  if (read(kFileHeader.size()) != kFileHeader || !file) return 0;

  uint64_t end = position;
  for (std::string record;;) {
    read(padding_at(position));
    const std::string header = read(kChunkHeaderSize);
    const std::string payload = read(static_cast<uint8_t>(header[4]) + 256U * static_cast<uint8_t>(header[5]));
    const char type = header.back();
    if (!file || header != chunk_header(type, payload)) return end;
    record += payload;
    if (type == kFirst || type == kMiddle) continue;
    if (!keep(record)) return end;
    end = position;
    record.clear();
  }
}

}  // namespace

WandbFile::WandbFile(const std::filesystem::path& path, const std::function<bool(std::string_view)>& keep)
    : file_(path) {
  file_.cut_to(end_of_kept(path, keep));
  if (file_.size() == 0) file_.append(kFileHeader);
}

void WandbFile::append(const std::vector<std::string>& records) {
  const uint64_t start = file_.size();
  std::string bytes;
  for (std::string_view rest : records) {
    for (bool is_first = true; is_first || !rest.empty(); is_first = false) {
      bytes.append(padding_at(start + bytes.size()), '\0');
      const std::string_view piece =
          rest.substr(0, kBlockSize - (start + bytes.size()) % kBlockSize - kChunkHeaderSize);
      rest.remove_prefix(piece.size());
      const char if_last = is_first ? kWhole : kLast;
      const char otherwise = is_first ? kFirst : kMiddle;
      bytes.append(chunk_header(rest.empty() ? if_last : otherwise, piece)).append(piece);
    }
  }
  file_.append(bytes);
}

}  // namespace lockstep::detail
