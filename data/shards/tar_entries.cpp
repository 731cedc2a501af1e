#include <lockstep/data/shards/tar_entries.h>

#include <archive_entry.h>

#include <algorithm>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

// A tar ends with a mark of zeros, and most programs then pad it to a whole record.
constexpr int64_t kTarBlockBytes = 512;
constexpr int64_t kTarEndMarkBytes = 2 * kTarBlockBytes;
constexpr int64_t kTarRecordBytes = 20 * kTarBlockBytes;

}  // namespace

TarEntries::TarEntries(const InputFile& file, int64_t byte)
    : source_(unpack(file)), can_seek_(source_->try_seeking(byte)), block_(size_t{1} << 18U) {
  if (byte > 0 && can_seek_) {
    block_start_ = block_end_ = byte;
  } else {
    tar_start_ = 0;
  }
  open_at(block_start_);
}

bool TarEntries::read_block() {
  const auto count = static_cast<int64_t>(source_->read(block_));
  if (count > 0) block_start_ = std::exchange(block_end_, block_end_ + count);
  return count > 0;
}

la_ssize_t TarEntries::supply(archive* /*reading*/, void* self, const void** block) try {
  auto& entries = *static_cast<TarEntries*>(self);
  if (entries.supplied_ == entries.block_end_ && !entries.read_block()) return 0;
  *block = entries.block_.data() + (entries.supplied_ - entries.block_start_);
  return entries.block_end_ - std::exchange(entries.supplied_, entries.block_end_);
} catch (const Error& error) {
  static_cast<TarEntries*>(self)->source_error_ = error.what();
  return ARCHIVE_FATAL;
}

void TarEntries::open_at(int64_t byte) {
  supplied_ = opened_at_ = entry_byte_ = byte;
  archive_.reset(archive_read_new());
  archive_read_support_format_tar(archive_.get());
  if (archive_read_open(archive_.get(), this, nullptr, supply, nullptr) != ARCHIVE_OK) fail_on_damage();
}

/// Any zeros in place of a header end a tar for libarchive, so only their number tells an end from lost data.
bool TarEntries::open_next_tar() {
  if (!source_error_.empty()) fail(source_error_);
  int64_t byte = opened_at_ + archive_filter_bytes(archive_.get(), 0);
  if (byte == entry_byte_) fail("it is cut short");
  const auto is_short_enough = [&] { return byte - entry_byte_ < kTarEndMarkBytes + kTarRecordBytes; };
  const auto has_more = [&] { return byte < block_end_ || read_block(); };
  while (is_short_enough() && has_more() && block_.at(byte - block_start_) == 0) ++byte;
  if (is_short_enough() && !has_more()) return false;

  const int64_t next_start = byte / kTarBlockBytes * kTarBlockBytes;
  const bool is_padded = (next_start - tar_start_.value_or(next_start)) % kTarRecordBytes == 0;
  const int64_t zeros = next_start - entry_byte_;
  if (!is_short_enough() || zeros < kTarEndMarkBytes || (zeros > kTarEndMarkBytes && !is_padded)) {
    fail("from byte ", entry_byte_,
         " on it has zeros where files should be, as a copy has that did not finish. Copy it ",
         "again. If it is whole, make it with tar's usual blocking factor");
  }
  ++tars_ended_;
  tar_start_ = next_start;
  open_at(next_start);
  return true;
}

std::optional<TarEntries::Entry> TarEntries::next() {
  archive_entry* entry = nullptr;
  int status = ARCHIVE_EOF;
  while (status == ARCHIVE_EOF) {
    status = archive_read_next_header(archive_.get(), &entry);
    entry_byte_ = opened_at_ + archive_read_header_position(archive_.get());
    if (status == ARCHIVE_EOF && !open_next_tar()) return std::nullopt;
  }
  // A warning says only that a name is not in the locale's encoding.
  if ((status != ARCHIVE_OK && status != ARCHIVE_WARN) || archive_entry_pathname(entry) == nullptr) fail_on_damage();
  const bool is_as_it_is = can_seek_ && archive_entry_sparse_count(entry) == 0;
  return Entry{archive_entry_pathname(entry), archive_entry_size(entry), archive_entry_filetype(entry) == AE_IFDIR,
               archive_entry_filetype(entry) == AE_IFREG && archive_entry_hardlink(entry) == nullptr,
               is_as_it_is ? std::optional(opened_at_ + archive_filter_bytes(archive_.get(), 0)) : std::nullopt};
}

void TarEntries::read(std::string& contents) {
  if (archive_read_data(archive_.get(), contents.data(), contents.size()) != std::ssize(contents)) fail_on_damage();
}

void TarEntries::fail_on_damage() const {
  if (!source_error_.empty()) fail(source_error_);
  const char* reason = archive_error_string(archive_.get());
  fail("it is not a tar, or is damaged after byte ", entry_byte_, ": ", printable(reason == nullptr ? "" : reason));
}

}  // namespace lockstep::detail
