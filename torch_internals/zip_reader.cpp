#include <lockstep/torch_internals/zip_reader.h>

#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <utility>
#include <vector>

#include <zlib.h>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

/// LibTorch's reader unpacks a few short records when it opens a file, to whatever size they claim. Only the zip's
/// directory needs a long read, so refusing a second one bounds that.
class GuardedFile final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit GuardedFile(const InputFile& file) : file_(file) {}

  [[nodiscard]] size_t size() const override { return file_.size(); }

  size_t read(uint64_t offset, void* destination, size_t count, const char* /*what*/) const override {
    constexpr size_t kShortRead = 4096;
    if (offset > size() || count > size() - offset) return 0;
    if (count > kShortRead && std::exchange(has_read_long_, true)) return 0;
    file_.read(offset, destination, count);
    return count;
  }

 private:
  const InputFile& file_;
  mutable bool has_read_long_ = false;
};

template <class Number>
Number number_at(const InputFile& file, uint64_t offset) {
  Number number = 0;
  if (offset > file.size() || file.size() - offset < sizeof(number)) fail("it is cut short");
  file.read(offset, &number, sizeof(number));
  return number;
}

}  // namespace

ZipReader::ZipReader(const InputFile& file) : file_(file) {
  try {
    reader_ = std::make_unique<caffe2::serialize::PyTorchStreamReader>(std::make_shared<GuardedFile>(file));
    for (std::string& name : reader_->getAllRecords()) names_.insert(std::move(name));
  } catch (const std::exception&) {
    fail("it is not an archive that torch.export.save wrote, or it is damaged or cut short");
  }
}

ZipReader::~ZipReader() = default;

/// LibTorch's reader ignores checksums, so they are taken from the places that the zip format gives them.
ZipReader::Record ZipReader::locate(const std::string& name) const {
  constexpr uint64_t kFlagsAt = 6;
  constexpr uint64_t kMethodAt = 8;
  constexpr uint64_t kCrcAt = 14;
  constexpr unsigned kCrcFollowsData = 8;
  constexpr uint32_t kDescriptorMark = 0x08074b50;

  if (!names_.contains(name)) fail("it is damaged: the record ", quote(name), " is missing");
  const uint64_t header = reader_->getRecordHeaderOffset(name);
  if (header > file_.size() || number_at<uint16_t>(file_, header + kMethodAt) != 0) {
    fail("its record ", quote(name), " is compressed or damaged. Use the file as torch.export.save wrote it");
  }
  Record record{reader_->getRecordOffset(name), reader_->getRecordSize(name),
                number_at<uint32_t>(file_, header + kCrcAt)};
  if (record.offset > file_.size() || record.size > file_.size() - record.offset)
    fail("it is damaged: the record ", quote(name), " ends past the end of the file");
  if ((number_at<uint16_t>(file_, header + kFlagsAt) & kCrcFollowsData) != 0) {
    const uint64_t end = record.offset + record.size;
    const bool is_marked = number_at<uint32_t>(file_, end) == kDescriptorMark;
    record.crc32 = number_at<uint32_t>(file_, is_marked ? end + sizeof(kDescriptorMark) : end);
  }
  return record;
}

void ZipReader::read(const std::string& name, void* destination) const {
  constexpr uint64_t kBlock = uint64_t{1} << 18U;  // Still in the cache when it is summed.
  const Record record = locate(name);
  std::vector<Bytef> scratch(destination == nullptr ? std::min(kBlock, record.size) : 0);
  uLong crc = 0;
  for (uint64_t done = 0; done < record.size; done += kBlock) {
    const uint64_t count = std::min(kBlock, record.size - done);
    Bytef* block = destination == nullptr ? scratch.data() : static_cast<Bytef*>(destination) + done;
    file_.read(record.offset + done, block, count);
    crc = crc32_z(crc, block, count);
  }
  if (crc != record.crc32) fail("it is damaged: the record ", quote(name), " does not match its checksum");
}

}  // namespace lockstep::detail
