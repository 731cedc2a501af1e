#include <lockstep/data/shards/unpacking.h>

#include <archive.h>

#include <algorithm>
#include <array>
#include <vector>

#include <zlib.h>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

constexpr size_t kPackedBlockBytes = size_t{1} << 16U;

class PlainFile final : public Unpacker {
 public:
  explicit PlainFile(const InputFile& file) : file_(file) {}

  size_t read(std::span<char> block) override {
    const uint64_t count = std::min<uint64_t>(block.size(), file_.size() - byte_);
    file_.read(byte_, block.data(), count);
    byte_ += count;
    return count;
  }

  bool try_seeking(uint64_t byte) override {
    byte_ = std::min(byte, file_.size());
    return true;
  }

 private:
  const InputFile& file_;
  uint64_t byte_ = 0;
};

/// libarchive reads gzip too, but ignores its checksums.
class GzipFile final : public Unpacker {
 public:
  explicit GzipFile(const InputFile& file) : packed_(file) {
    constexpr int kWithGzipHeader = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kWithGzipHeader) != Z_OK) throw std::bad_alloc();
  }
  GzipFile(const GzipFile&) = delete;
  GzipFile& operator=(const GzipFile&) = delete;
  ~GzipFile() override { inflateEnd(&stream_); }

  size_t read(std::span<char> block) override {
    stream_.next_out = reinterpret_cast<Bytef*>(block.data());
    stream_.avail_out = static_cast<uInt>(block.size());
    while (stream_.avail_out > 0) {
      if (stream_.avail_in == 0) {
        stream_.next_in = reinterpret_cast<Bytef*>(block_.data());
        stream_.avail_in = static_cast<uInt>(packed_.read(block_));
      }
      if (is_between_parts_ && stream_.avail_in == 0) break;
      if (is_between_parts_ && *stream_.next_in == 0) {  // Some programs pad their output.
        ++stream_.next_in;
        --stream_.avail_in;
        continue;
      }
      const int status = inflate(&stream_, Z_NO_FLUSH);
      is_between_parts_ = status == Z_STREAM_END;
      if (is_between_parts_) {
        inflateReset(&stream_);
      } else if (status != Z_OK) {
        fail(stream_.msg == nullptr ? "its gzip data is cut short" : concat("its gzip data is damaged: ", stream_.msg));
      }
    }
    return block.size() - stream_.avail_out;
  }

 private:
  PlainFile packed_;
  std::vector<char> block_ = std::vector<char>(kPackedBlockBytes);
  z_stream stream_{};
  bool is_between_parts_ = false;
};

/// Whatever else libarchive unpacks.
class PackedFile final : public Unpacker {
 public:
  explicit PackedFile(const InputFile& file) : packed_(file) {
    for (const auto support : {archive_read_support_format_raw, archive_read_support_filter_zstd,
                               archive_read_support_filter_xz, archive_read_support_filter_bzip2}) {
      support(archive_.get());
    }
    archive_entry* entry = nullptr;
    if (archive_read_open(archive_.get(), this, nullptr, supply, nullptr) != ARCHIVE_OK ||
        archive_read_next_header(archive_.get(), &entry) != ARCHIVE_OK) {
      fail_on_packing();
    }
  }

  [[nodiscard]] bool is_plain() const { return archive_filter_code(archive_.get(), 0) == ARCHIVE_FILTER_NONE; }

  size_t read(std::span<char> block) override {
    const la_ssize_t count = archive_read_data(archive_.get(), block.data(), block.size());
    if (count < 0) fail_on_packing();
    return count;
  }

 private:
  static la_ssize_t supply(archive* reading, void* self, const void** block) try {
    auto& file = *static_cast<PackedFile*>(self);
    *block = file.block_.data();
    return static_cast<la_ssize_t>(file.packed_.read(file.block_));
  } catch (const Error& error) {
    archive_set_error(reading, EIO, "%s", error.what());
    return ARCHIVE_FATAL;
  }

  [[noreturn]] void fail_on_packing() const {
    const char* reason = archive_error_string(archive_.get());
    fail("it cannot be unpacked: ", printable(reason == nullptr ? "it is cut short" : reason));
  }

  PlainFile packed_;
  std::vector<char> block_ = std::vector<char>(kPackedBlockBytes);
  std::unique_ptr<archive, decltype(&archive_read_free)> archive_{archive_read_new(), archive_read_free};
};

}  // namespace

std::unique_ptr<Unpacker> unpack(const InputFile& file) {
  std::array<char, 3> start{};
  if (PlainFile(file).read(start) == 0) fail("it is empty");
  if (std::string_view(start.data(), start.size()) == "\x1F\x8B\x08") return std::make_unique<GzipFile>(file);
  auto packed = std::make_unique<PackedFile>(file);
  if (packed->is_plain()) return std::make_unique<PlainFile>(file);
  return packed;
}

}  // namespace lockstep::detail
