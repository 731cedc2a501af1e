#include <lockstep/formats/safetensors.h>

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <unordered_map>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/core/large_tensor.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/formats/json.h>
#include <lockstep/formats/mapped_weights.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep {
namespace detail {
namespace {

/// Headers past this size are refused unread. It is the limit of the reference implementation.
constexpr uint64_t kMaxSafetensorsHeaderBytes = 100'000'000;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

using nlohmann::json;

constexpr std::string_view kMetadataKey = "__metadata__";
constexpr uint64_t kLengthBytes = sizeof(uint64_t);
constexpr size_t kMaxDimensions = 64;
constexpr size_t kMaxNesting = 3;

struct TypeCode {
  std::string_view code;
  at::ScalarType type;
};

constexpr auto kTypeCodes = std::to_array<TypeCode>({
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
    {"C64", at::kComplexFloat},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
});

struct Entry {
  std::string name;
  at::ScalarType type;
  std::vector<int64_t> shape;
  int64_t begin;
  int64_t end;
};

std::vector<int64_t> sizes_in(const std::string& name, const json& entry, const char* field, size_t most) {
  const auto list = entry.find(field);
  const auto is_size = [](const json& item) { return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX; };
  if (list == entry.end() || !list->is_array() || list->size() > most || !std::ranges::all_of(*list, is_size)) {
    fail("tensor ", quote(name), " has no valid ", field);
  }
  return list->get<std::vector<int64_t>>();
}

Entry parse_entry(const std::string& name, const json& entry) {
  const auto code = entry.find("dtype");
  if (code == entry.end() || !code->is_string()) fail("tensor ", quote(name), " has no valid dtype");
  const auto* const known = std::ranges::find(kTypeCodes, code->get<std::string>(), &TypeCode::code);
  if (known == kTypeCodes.end()) {
    fail("tensor ", quote(name), " has the unsupported dtype ", quote(code->get<std::string>()));
  }
  std::vector<int64_t> shape = sizes_in(name, entry, "shape", kMaxDimensions);
  const std::vector<int64_t> offsets = sizes_in(name, entry, "data_offsets", 2);
  if (offsets.size() != 2) fail("tensor ", quote(name), " has no valid data_offsets");

  // Zero-length dimensions are left out, since the strides of an empty tensor must not overflow either.
  auto bytes = static_cast<int64_t>(c10::elementSize(known->type));
  for (const int64_t length : shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(length, 1), &bytes)) {
      fail("tensor ", quote(name), " has an impossibly large shape");
    }
  }
  if (std::ranges::find(shape, 0) != shape.end()) bytes = 0;
  if (offsets[1] - offsets[0] != bytes) {
    fail("tensor ", quote(name), " is ", describe(known->type, shape), ", which takes ", bytes,
         " bytes, but its offsets span ", offsets[1] - offsets[0]);
  }
  return {name, known->type, std::move(shape), offsets[0], offsets[1]};
}

/// The tensors must cover the data exactly, with no gap or overlap.
void check_coverage(std::vector<Entry>& entries, uint64_t data_bytes) {
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  int64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) fail("tensor ", quote(entry.name), " starts at ", entry.begin, " instead of ", covered);
    covered = entry.end;
  }
  if (std::cmp_not_equal(covered, data_bytes)) {
    fail("its header describes ", covered, " bytes of data, but ", data_bytes, " follow",
         std::cmp_greater(covered, data_bytes) ? "; it may be cut short" : "");
  }
}

using ReadAt = std::function<void(uint64_t offset, void* destination, uint64_t count)>;

std::string read_header(uint64_t size, const ReadAt& read) {
  if (size < kLengthBytes) fail("it has only ", size, " bytes");
  std::array<char, kLengthBytes> start{};
  read(0, start.data(), start.size());
  const auto length = std::bit_cast<uint64_t>(start);
  if (length > kMaxSafetensorsHeaderBytes) {
    const std::string_view text(start.data(), start.size());
    if (text.starts_with("PK\3\4")) fail("it is a zip archive, as torch.save writes. Save it with safetensors instead");
    if (text == "version ") fail("it is a Git LFS pointer. Fetch the real file with 'git lfs pull'");
    fail("its header claims ", length, " bytes, past the limit of ", kMaxSafetensorsHeaderBytes);
  }
  if (length > size - kLengthBytes) fail("its header claims ", length, " bytes of ", size, "; it may be cut short");
  std::string header(length, '\0');
  read(kLengthBytes, header.data(), length);
  return header;
}

Safetensors decode(uint64_t size, const ReadAt& read, const PlaceTensor& place) {
  const std::string header_text = read_header(size, read);
  const json header = parse_json(header_text, kMaxNesting);
  if (!header.is_object()) fail("its header is not a JSON object");

  Safetensors contents;
  std::vector<Entry> entries;
  for (const auto& [name, value] : header.items()) {
    if (name != kMetadataKey) {
      entries.push_back(parse_entry(name, value));
    } else if (value.is_object() && std::ranges::all_of(value, &json::is_string)) {
      value.get_to(contents.metadata);
    } else if (!value.is_null()) {
      fail("its metadata does not map text to text");
    }
  }
  const uint64_t data_start = kLengthBytes + header_text.size();
  check_coverage(entries, size - data_start);

  for (const Entry& entry : entries)
    contents.tensors[entry.name] = place(data_start + entry.begin, entry.shape, entry.type);
  return contents;
}

at::Tensor read_tensor(const ReadAt& read, uint64_t offset, at::IntArrayRef shape, at::ScalarType type) {
  const at::Tensor tensor = large_tensor(shape, TensorLayout::contiguous(type, shape).strides, type);
  if (tensor.numel() > 0) read(offset, tensor.data_ptr(), tensor.nbytes());
  // A bool that holds any byte but 0 or 1 is undefined behaviour.
  return type == at::kBool ? tensor.view(at::kByte).ne(0) : tensor;
}

at::Tensor tensor_in_file(const ReadAt& read, uint64_t offset, at::IntArrayRef shape, at::ScalarType type) {
  if (c10::multiply_integers(shape) <= 1) return read_tensor(read, offset, shape, type);
  const auto read_range = [=](int64_t start, const at::Tensor& destination) {
    constexpr int64_t kPiece = int64_t{1} << 18U;
    for (int64_t done = 0; done < destination.numel(); done += kPiece) {
      const at::Tensor piece = destination.slice(0, done, done + kPiece);
      piece.copy_(read_tensor(read, offset + (start + done) * c10::elementSize(type), piece.sizes(), type));
    }
  };
  const auto load = [=, sizes = shape.vec()] { return read_tensor(read, offset, sizes, type); };
  return loaded_on_use(TensorLayout::contiguous(type, shape), at::kCPU, load, read_range);
}

Safetensors decode_file(const InputFile& file, const PlaceTensor& place) try {
  return place_safetensors(file, place);
} catch (const Error& error) {
  fail(quote(file.path().string()), " is not a valid safetensors file: ", error.what());
}

std::string_view code_for(const std::string& name, const at::Tensor& tensor) {
  if (name == kMetadataKey) fail("safetensors reserves the name ", kMetadataKey);
  if (!tensor.defined() || tensor.layout() != at::kStrided)
    fail("cannot save ", quote(name), ": it is not a dense tensor");
  const auto* const known = std::ranges::find(kTypeCodes, tensor.scalar_type(), &TypeCode::type);
  if (known == kTypeCodes.end())
    fail("cannot save ", quote(name), ": safetensors has no ", type_name(tensor.scalar_type()));
  return known->code;
}

}  // namespace

EncodedSafetensors::EncodedSafetensors(const Safetensors& contents) {
  json header = json::object();
  if (!contents.metadata.empty()) header[kMetadataKey] = contents.metadata;
  for (const auto& [name, tensor] : contents.tensors) header[name]["dtype"] = code_for(name, tensor);

  // Widest types first, so that every tensor is aligned for readers that map the file.
  std::vector<std::pair<std::string, at::Tensor>> ordered(contents.tensors.begin(), contents.tensors.end());
  std::ranges::stable_sort(ordered, std::greater(), [](const auto& item) { return item.second.element_size(); });
  uint64_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    await_arrival(tensor);
    if (tensor.numel() > 0) tensors_.push_back(tensor.detach());
    header[name]["shape"] = tensor.sizes().vec();
    header[name]["data_offsets"] = {offset, offset + tensor.nbytes()};
    offset += tensor.nbytes();
  }

  std::string text;
  try {
    text = header.dump();
  } catch (const json::type_error&) {
    fail("cannot save as safetensors: a tensor's name or the metadata is not valid UTF-8");
  }
  text.resize((text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');
  if (text.size() > kMaxSafetensorsHeaderBytes) {
    fail("cannot save as safetensors: names and metadata take ", text.size(), " bytes, past the limit of ",
         kMaxSafetensorsHeaderBytes);
  }
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  header_ = std::string(length.begin(), length.end()) + text;
  size_ = header_.size() + offset;
}

std::string_view EncodedSafetensors::next(uint64_t most) {
  if (piece_ > tensors_.size()) return {};
  std::string_view piece = header_;
  if (piece_ > 0) {
    if (offset_in_piece_ == 0) {
      plain_.reset();
      plain_ = with_memory(tensors_[piece_ - 1].cpu().resolve_conj().resolve_neg().contiguous());
    }
    piece = {static_cast<const char*>(plain_.const_data_ptr()), plain_.nbytes()};
  }
  const std::string_view taken = piece.substr(offset_in_piece_, most);
  offset_in_piece_ = (offset_in_piece_ + taken.size()) % piece.size();
  if (offset_in_piece_ == 0) ++piece_;
  return taken;
}

std::string EncodedSafetensors::bytes() const {
  std::string bytes;
  for (EncodedSafetensors rest = *this; bytes.size() < size_;) bytes += rest.next();
  return bytes;
}

Safetensors decode_safetensors(std::string_view bytes) {
  const ReadAt read = [&](uint64_t offset, void* destination, uint64_t count) {
    bytes.copy(static_cast<char*>(destination), count, offset);
  };
  return decode(bytes.size(), read, std::bind_front(read_tensor, read));
}

Safetensors place_safetensors(const InputFile& file, const PlaceTensor& place) {
  return decode(file.size(), std::bind_front(&InputFile::read, &file), place);
}

Safetensors open_safetensors(const std::filesystem::path& path) {
  const auto input = std::make_shared<const InputFile>(path);
  const auto file = std::make_shared<const WeightFile>(input);
  std::unordered_map<TensorId, uint64_t> offsets;
  Safetensors contents = decode_file(*input, [&](uint64_t offset, at::IntArrayRef shape, at::ScalarType type) {
    at::Tensor tensor = tensor_in_file(std::bind_front(&InputFile::read, input), offset, shape, type);
    offsets[id_of(tensor)] = offset;
    return tensor;
  });
  if (file->may_be_pruned()) return contents;
  for (const auto& [name, tensor] : contents.tensors) {
    if (tensor.numel() > 0)
      note_origin(tensor, std::make_shared<Origin>(file, name, offsets.at(id_of(tensor)), tensor.nbytes()));
  }
  return contents;
}

}  // namespace detail

void save_safetensors(const std::filesystem::path& path, const Safetensors& contents) {
  detail::EncodedSafetensors encoded(contents);
  detail::OutputFile file(path);
  for (std::string_view piece; !(piece = encoded.next()).empty();) file.append(piece);
  detail::MappedFiles(contents.tensors).check();
  file.commit();
}

Safetensors load_safetensors(const std::filesystem::path& path) {
  const detail::InputFile file(path);
  const detail::ReadAt read = std::bind_front(&detail::InputFile::read, &file);
  return detail::decode_file(file, std::bind_front(detail::read_tensor, read));
}

}  // namespace lockstep
