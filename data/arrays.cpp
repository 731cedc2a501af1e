#include <lockstep/data/arrays.h>

#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <map>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/core/mapping.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/formats/json.h>

namespace lockstep {

using detail::fail;

namespace {

/// Whatever may be written to counts against `ulimit -d`, however little of it is. The model needs that room.
bool strains_data_limit(size_t bytes) {
  rlimit limit{};
  return getrlimit(RLIMIT_DATA, &limit) == 0 && bytes > limit.rlim_cur / 4;
}

/// It stays mapped for as long as a tensor over it lives.
class MappedFile {
 public:
  explicit MappedFile(const detail::InputFile& file) : size_(file.size()) {
    if (size_ == 0) return;
    if (!strains_data_limit(size_)) start_ = detail::map_privately(file, 0, size_, /*is_writable=*/true);
    if (!start_) start_ = detail::map_privately(file, 0, size_, /*is_writable=*/false);
    if (!start_) detail::fail_with_errno("it cannot be mapped");
  }

  [[nodiscard]] std::string_view bytes() const { return {start_.get(), size_}; }

  [[nodiscard]] at::Tensor tensor(uint64_t offset, at::IntArrayRef shape, at::ScalarType type) const {
    if (std::ranges::count(shape, 0) > 0) return at::empty(shape, type);
    if (offset % c10::elementSize(type) != 0)
      fail("its numbers are not aligned, so it cannot be mapped. Save it again");
    return at::from_blob(start_.get() + offset, shape, [kept = start_](void*) {}, at::dtype(type));
  }

 private:
  std::shared_ptr<char> start_;
  size_t size_;
};

template <class Read>
auto naming_file(const std::filesystem::path& path, const Read& read) {
  const detail::InputFile file(path);
  try {
    return read(file, MappedFile(file));
  } catch (const Error& error) {
    fail("cannot map ", quote(path.string()), ": ", error.what());
  } catch (const nlohmann::json::exception&) {
    fail("cannot map ", quote(path.string()), ": its header is damaged");
  }
}

/// The header is a Python dict, which these few changes make JSON.
nlohmann::json parse_npy_header(std::string text) {
  for (const auto& [python, json] : {std::pair("'", "\""),
                                     {"(", "["},
                                     {")", "]"},
                                     {"True", "true"},
                                     {"False", "false"},
                                     {" ", ""},
                                     {"L", ""},
                                     {",]", "]"},
                                     {",}", "}"}}) {
    for (size_t place = 0; (place = text.find(python, place)) != std::string::npos;)
      text.replace(place, std::strlen(python), json);
  }
  return detail::parse_json(text, 16);
}

at::ScalarType npy_type(const nlohmann::json& description) {
  static const std::map<std::string, at::ScalarType> types{
      {"b1", at::kBool},   {"?", at::kBool},          {"u1", at::kByte},          {"i1", at::kChar},
      {"u2", at::kUInt16}, {"i2", at::kShort},        {"u4", at::kUInt32},        {"i4", at::kInt},
      {"u8", at::kUInt64}, {"i8", at::kLong},         {"f2", at::kHalf},          {"f4", at::kFloat},
      {"f8", at::kDouble}, {"c8", at::kComplexFloat}, {"c16", at::kComplexDouble}};
  // Other writers than NumPy mark the byte order in other ways, and single bytes have none.
  std::string code = description.is_string() ? description.get<std::string>() : "";
  const bool is_big_endian = code.starts_with('>');
  if (code.find_first_of("<>=|") == 0) code.erase(0, 1);
  const auto found = types.find(code);
  if (found == types.end() || (is_big_endian && c10::elementSize(found->second) > 1)) {
    fail("it holds ", printable(detail::json_text(description).substr(0, 100)),
         ", and not little-endian numbers. Convert it with astype() before saving");
  }
  return found->second;
}

at::Tensor read_npy(const detail::InputFile& /*file*/, const MappedFile& mapped) {
  constexpr std::string_view kMagic = "\x93NUMPY";
  constexpr size_t kLengthAt = 8;
  constexpr uint32_t kLongestHeader = 1U << 16U;
  const std::string_view bytes = mapped.bytes();
  if (bytes.starts_with("PK")) fail("it is a zip, as numpy.savez writes. Unzip it, or save each array with numpy.save");
  if (!bytes.starts_with(kMagic) || bytes.size() < kLengthAt + sizeof(uint32_t))
    fail("it is not a file from numpy.save");
  const size_t width = bytes[kMagic.size()] == 1 ? sizeof(uint16_t) : sizeof(uint32_t);
  uint32_t length = 0;
  std::memcpy(&length, bytes.data() + kLengthAt, width);
  const size_t start = kLengthAt + width + length;
  if (length > kLongestHeader || start > bytes.size()) fail("its header is damaged or cut short");

  const nlohmann::json header = parse_npy_header(std::string(bytes.substr(kLengthAt + width, length)));
  const at::ScalarType type = npy_type(header.at("descr"));
  std::vector<int64_t> shape;
  auto needed = static_cast<int64_t>(c10::elementSize(type));
  for (const nlohmann::json& size : header.at("shape")) {
    if (!size.is_number_unsigned() || size > INT64_MAX || __builtin_mul_overflow(needed, size.get<int64_t>(), &needed))
      fail("its header is damaged");
    shape.push_back(size);
  }
  if (std::cmp_greater(needed, bytes.size() - start))
    fail("it is cut short: ", detail::describe(type, shape), " takes ", needed, " bytes, and it has ",
         bytes.size() - start);
  if (!header.at("fortran_order").get<bool>()) return mapped.tensor(start, shape, type);

  std::ranges::reverse(shape);
  std::vector<int64_t> axes(shape.size());
  for (size_t axis = 0; axis < axes.size(); ++axis) axes[axis] = static_cast<int64_t>(axes.size() - 1 - axis);
  return mapped.tensor(start, shape, type).permute(axes);
}

}  // namespace

at::Tensor map_npy(const std::filesystem::path& path) {
  return naming_file(path, read_npy);
}

Safetensors map_safetensors(const std::filesystem::path& path) {
  return naming_file(path, [](const detail::InputFile& file, const MappedFile& mapped) {
    return detail::place_safetensors(file, std::bind_front(&MappedFile::tensor, &mapped));
  });
}

at::Tensor map_raw(const std::filesystem::path& path, at::ScalarType type) {
  return naming_file(path, [&](const detail::InputFile& file, const MappedFile& mapped) {
    if (mapped.bytes().starts_with("\x93NUMPY")) fail("it has a header, from numpy.save. Use map_npy");
    if (file.size() % c10::elementSize(type) != 0)
      fail("its ", file.size(), " bytes are no whole number of ", detail::type_name(type));
    return mapped.tensor(0, {static_cast<int64_t>(file.size() / c10::elementSize(type))}, type);
  });
}

TokenWindows::TokenWindows(at::Tensor tokens, int64_t length, std::optional<int64_t> stride)
    : tokens_(std::move(tokens)), length_(length), stride_(stride.value_or(length)) {
  if (length_ < 1 || stride_ < 1)
    fail("TokenWindows needs a length and a stride of 1 or more, not ", length_, " and ", stride_);
  if (!tokens_.defined() || tokens_.dim() != 1 || !at::isIntegralType(tokens_.scalar_type(), false) ||
      tokens_.size(0) <= length_)
    fail("TokenWindows needs more than ", length_, " integers in one dimension, but got ", detail::describe(tokens_));
}

std::pair<at::Tensor, at::Tensor> TokenWindows::get(int64_t index) const {
  const at::Tensor window = tokens_.narrow(0, index * stride_, length_ + 1).to(at::kLong);
  return {window.narrow(0, 0, length_), window.narrow(0, 1, length_)};
}

}  // namespace lockstep
