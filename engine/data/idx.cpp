#include <lockstep/engine/data/idx.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>

#include <ATen/ops/empty.h>
#include <zlib.h>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/core/tensor_text.h>

namespace lockstep {
namespace {

constexpr int64_t kMaxIdxBytes = int64_t{16} << 30U;

namespace fs = std::filesystem;
using detail::concat;
using detail::describe;
using detail::fail;

/// The most that gzip can expand a byte to.
constexpr int64_t kMaxInflation = 1032;

class IdxReader {
 public:
  explicit IdxReader(const fs::path& path)
      : name_(quote(path.string())),
        file_bytes_(static_cast<int64_t>(detail::InputFile(path).size())),
        file_(gzopen(path.c_str(), "rbe"), gzclose) {
    if (!file_) detail::fail_with_errno("cannot open ", name_);
    gzbuffer(file_.get(), 1U << 18U);
  }

  at::Tensor read() {
    const auto [type, shape] = read_header();
    auto bytes = static_cast<int64_t>(c10::elementSize(type));
    for (const int64_t length : shape) {
      if (__builtin_mul_overflow(bytes, length, &bytes) || bytes > kMaxIdxBytes) {
        fail(name_, " claims to hold ", describe(type, shape), ", which is past the limit of ", kMaxIdxBytes >> 30U,
             " GiB");
      }
    }
    const std::string promise = concat("its header promises ", describe(type, shape), ", which is ", bytes, " bytes");
    if (bytes / kMaxInflation > file_bytes_) fail(name_, " is cut short: ", promise, ". Fetch it again");

    const at::Tensor tensor = at::empty(shape, type);
    auto* data = static_cast<unsigned char*>(tensor.data_ptr());
    if (const int64_t got = take(data, bytes); got < bytes) {
      fail(name_, " is cut short: ", promise, ", but ", got, " follow. Fetch it again");
    }
    // Reading on to the end also makes zlib verify the checksum.
    if (unsigned char extra = 0; take(&extra, 1) > 0) fail(name_, " is too long: ", promise, ", but more follow");
    if (ends_early_) fail(name_, " is cut short: its checksum is missing. Fetch it again");

    const int64_t width = tensor.element_size();
    for (int64_t first = 0; width > 1 && first < bytes; first += width)
      std::reverse(data + first, data + first + width);
    return tensor;
  }

 private:
  std::pair<at::ScalarType, std::vector<int64_t>> read_header() {
    const std::map<int, at::ScalarType> types{{0x08, at::kByte}, {0x09, at::kChar},  {0x0B, at::kShort},
                                              {0x0C, at::kInt},  {0x0D, at::kFloat}, {0x0E, at::kDouble}};
    const std::array<unsigned char, 4> magic = take_word();
    if (magic[0] != 0 || magic[1] != 0 || !types.contains(magic[2]) || magic[3] == 0) {
      const bool gzip_again = magic[0] == 0x1f && magic[1] == 0x8b;
      fail(name_, " is not an IDX file",
           gzip_again ? ": it was gzipped twice. Run gunzip on it"
                      : ". It may be an error page, or another kind of archive");
    }
    std::vector<int64_t> shape(magic[3]);
    for (int64_t& length : shape) {
      for (const unsigned char byte : take_word()) length = length * 256 + byte;
    }
    return {types.at(magic[2]), shape};
  }

  std::array<unsigned char, 4> take_word() {
    std::array<unsigned char, 4> word{};
    if (take(word.data(), word.size()) < std::ssize(word))
      fail(name_, " is cut short within its header. Fetch it again");
    return word;
  }

  int64_t take(void* destination, int64_t count) {
    const size_t got = gzfread(destination, 1, count, file_.get());
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) detail::fail_with_errno("cannot read ", name_);
    if (status != Z_OK && status != Z_BUF_ERROR) fail(name_, " is damaged: its gzip data is invalid. Fetch it again");
    ends_early_ = ends_early_ || status == Z_BUF_ERROR;  // The next read would clear it.
    return static_cast<int64_t>(got);
  }

  std::string name_;
  int64_t file_bytes_;
  bool ends_early_ = false;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
};

/// Besides the publisher's names, it tries those that unpacking tools and torchvision leave.
fs::path find_file(const fs::path& folder, const std::string& stem, const std::string& kind) {
  const std::string name = concat(stem, '-', kind);
  std::error_code error;
  for (const fs::path& place :
       {folder, folder / name, folder / "raw", folder / "FashionMNIST/raw", folder / "MNIST/raw"}) {
    for (const std::string& spelling : {name, name + ".gz", concat(stem, '.', kind), concat(stem, '.', kind, ".gz")}) {
      if (fs::is_regular_file(place / spelling, error)) return place / spelling;
    }
  }
  if (!fs::is_directory(folder, error)) fail("there is no folder ", quote(folder.string()), " to read ", name, " from");
  fail("the folder ", quote(folder.string()), " has neither ", name, " nor ", name, ".gz");
}

}  // namespace

at::Tensor read_idx(const fs::path& path) {
  return IdxReader(path).read();
}

Batch read_mnist(const fs::path& folder, const std::string& part, const MnistShape& shape) {
  const fs::path images_path = find_file(folder, part + "-images", "idx3-ubyte");
  const fs::path labels_path = find_file(folder, part + "-labels", "idx1-ubyte");
  const std::string images_name = quote(images_path.string());
  const std::string labels_name = quote(labels_path.string());

  const at::Tensor images = read_idx(images_path);
  if (images.scalar_type() != at::kByte || images.dim() != 3 || images.size(1) != shape.side ||
      images.size(2) != shape.side) {
    fail(images_name, " holds ", describe(images), ", but images must be uint8[N, ", shape.side, ", ", shape.side, ']');
  }
  const at::Tensor labels = read_idx(labels_path);
  if (labels.scalar_type() != at::kByte || labels.dim() != 1) {
    fail(labels_name, " holds ", describe(labels), ", but labels must be uint8[N]");
  }
  if (images.size(0) != labels.size(0)) {
    fail(images_name, " holds ", images.size(0), " images, but ", labels_name, " holds ", labels.size(0), " labels");
  }
  if (images.size(0) == 0) fail(images_name, " holds no images");

  const at::Tensor targets = labels.to(at::kLong);
  if (const auto highest = targets.max().item<int64_t>(); highest >= shape.classes) {
    fail(labels_name, " has the label ", highest, " at index ", targets.argmax().item<int64_t>(),
         ", but labels must be 0 to ", shape.classes - 1);
  }
  return {images.unsqueeze(1), targets};
}

}  // namespace lockstep
