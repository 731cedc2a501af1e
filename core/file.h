#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep {

/// Replaces `path` with `contents`, creating its folder if need be. A crash leaves the old file or the new one, whole.
void write_file(const std::filesystem::path& path, std::string_view contents);

/// The bytes of a regular file. Throws, naming it, if it cannot be read or is longer than `most_bytes`.
std::string read_file(const std::filesystem::path& path, uint64_t most_bytes);

/// Creates `folder` if need be, and throws unless files can be written there. Call it before a long run.
void prepare_folder(const std::filesystem::path& folder);

namespace detail {

/// Starts the name of a file or folder that is not yet, or no longer, whole.
inline constexpr std::string_view kPartialPrefix = ".partial-";

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int descriptor) : descriptor_(descriptor) {}
  Descriptor(Descriptor&& other) noexcept : descriptor_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    other.close();
    return *this;
  }
  ~Descriptor() { close(); }

  explicit operator bool() const { return descriptor_ >= 0; }
  [[nodiscard]] int get() const { return descriptor_; }
  int release() { return std::exchange(descriptor_, -1); }
  void close();

 private:
  int descriptor_ = -1;
};

/// Ignores a signal whose default is to end the process, unless the program has chosen otherwise.
void ignore_unless_handled(int signal);

/// Cleared for a program that keeps its signals to itself, after which that function does nothing.
inline std::atomic<bool> may_ignore_signals = true;

/// Writes all of `bytes`. On failure it returns false and leaves the reason in `errno`.
bool write_all(int descriptor, std::string_view bytes);

/// A file that replaces `path` when it is committed, and otherwise leaves nothing. Errors name it.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(OutputFile&&) = default;
  OutputFile& operator=(OutputFile&&) = delete;
  ~OutputFile();

  void append(std::string_view bytes);

  /// Waits for the disk.
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
  Descriptor descriptor_;
};

/// `write_file` for contents that lie in several pieces.
void write_pieces(const std::filesystem::path& path, std::span<const std::string_view> pieces);

/// Makes the creation, renaming and removal of the entries of `folder` durable.
void sync_folder(const std::filesystem::path& folder);

enum class Lock : uint8_t { Held, Busy, Unsupported };

/// Locks `file` until it is closed. It waits two seconds for a job that was just killed to let go. Some network file
/// systems have no locks.
Lock lock_exclusively(const Descriptor& file);

/// A regular file, open for reading. Errors name it.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  /// The same file, whatever its path has come to name.
  InputFile(const InputFile& other);
  InputFile(InputFile&&) = default;
  InputFile& operator=(InputFile&&) = default;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] uint64_t size() const { return size_; }
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }
  void read(uint64_t offset, void* destination, uint64_t count) const;
  [[nodiscard]] std::string first_bytes(uint64_t most) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  uint64_t size_ = 0;
};

/// The first line of a small system file, such as one under /proc; empty if there is none.
std::string first_line_of(const std::filesystem::path& path);

}  // namespace detail
}  // namespace lockstep
