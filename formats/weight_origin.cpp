#include <lockstep/formats/weight_origin.h>

#include <cstring>
#include <system_error>
#include <unordered_map>

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/torch_internals/tensor_memory.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

constexpr uint64_t kOriginBlock = uint64_t{4} << 20U;
constexpr const char* kOutOfPlace = "was changed, replaced or removed";

struct Provenance {
  WeakTensor tensor;
  std::shared_ptr<const Origin> origin = {};
  std::optional<uint64_t> alignment = {};
};

/// Not the tensors' own metadata, which `set_data` replaces.
std::unordered_map<TensorId, Provenance> provenances;
std::mutex provenances_mutex;

Provenance& provenance_for(const at::Tensor& tensor) {
  return provenances.try_emplace(id_of(tensor), Provenance{WeakTensor(tensor)}).first->second;
}

bool is_same_version(const struct stat& one, const struct stat& other) {
  const auto version = [](const struct stat& it) {
    return std::tuple(it.st_dev, it.st_ino, it.st_size, it.st_mtim.tv_sec, it.st_mtim.tv_nsec);
  };
  return version(one) == version(other);
}

/// This rank's elements, flat. Nothing if their bytes do not lie as a file has them.
std::optional<Share> flat_values(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || !tensor.is_contiguous() || tensor.is_quantized() || tensor.is_conj() ||
      tensor.is_neg())
    return std::nullopt;
  await_arrival(tensor);
  if (std::optional<Share> share = share_of(tensor)) return share;
  return Share{0, with_memory(tensor).detach().view(-1)};
}

/// The same 64-bit numbers each time, which have no pattern. No generator is drawn from.
at::Tensor scrambled_numbers(int64_t count, at::Device device) {
  constexpr int64_t kOddFactor = 0x5851'F42D'4C95'7F2D;
  at::Tensor numbers = at::arange(1, count + 1, at::device(device).dtype(at::kLong)).mul_(kOddFactor);
  for (const int shift : {31, 29}) numbers.bitwise_xor_(numbers.bitwise_right_shift(shift)).mul_(kOddFactor);
  return numbers;
}

}  // namespace

WeightFile::WeightFile(const std::shared_ptr<const InputFile>& input)
    : path_(input->path()), absolute_path_(absolute(path_)), input_(input) {
  if (fstat(input->descriptor(), &status_) != 0) fail_with_errno("cannot open ", quote(path_.string()));
  const std::scoped_lock lock(provenances_mutex);
  // This closes the files whose tensors are all gone.
  std::erase_if(provenances, [](const auto& entry) { return entry.second.tensor.is_gone(); });
}

std::shared_ptr<const InputFile> WeightFile::open() const try {
  const std::scoped_lock lock(mutex_);
  if (std::shared_ptr<const InputFile> input = input_.lock()) return input;
  auto input = std::make_shared<const InputFile>(absolute_path_);
  if (struct stat now{}; fstat(input->descriptor(), &now) != 0 || !is_same_version(now, status_)) return nullptr;
  input_ = input;
  return input;
} catch (const Error&) {
  return nullptr;
}

void WeightFile::keep_open() const {
  std::shared_ptr<const InputFile> input = open();
  const std::scoped_lock lock(mutex_);
  if (!kept_) kept_ = std::move(input);
}

bool WeightFile::may_be_pruned() const {
  std::error_code ignored;
  const std::filesystem::path folder = canonical(absolute_path_, ignored).parent_path();
  return exists(part_path(folder, kEnginePart), ignored) ||
         exists(part_path(folder.parent_path(), kEnginePart), ignored);
}

std::string WeightFile::change() const {
  const std::shared_ptr<const InputFile> input = open();
  if (!input) return kOutOfPlace;
  struct stat now{};
  if (fstat(input->descriptor(), &now) != 0) {
    const std::string reason = std::generic_category().message(errno);
    return concat("became unreadable (", reason, "), as when another host replaces or removes it,");
  }
  if (is_same_version(now, status_)) return "";
  return now.st_size != status_.st_size ? "was written to" : "was written to or touched (it has a new time)";
}

bool WeightFile::is_in_place() const {
  struct stat now{};
  return stat(absolute_path_.c_str(), &now) == 0 && is_same_version(now, status_);
}

void WeightFile::read(uint64_t offset, void* destination, uint64_t count) const {
  const std::shared_ptr<const InputFile> input = open();
  if (input) input->read(offset, destination, count);
  if (const std::string what = input ? change() : kOutOfPlace; !what.empty())
    fail(quote(path_.string()), ' ', what, " while its weights were being read");
}

uint32_t Origin::crc32() const {
  if (known_crc32 >= 0) return static_cast<uint32_t>(known_crc32);
  FileSum sum;
  for (std::string block; sum.bytes < size; sum.extend(block)) {
    block.resize(std::min(kOriginBlock, size - sum.bytes));
    file->read(offset + sum.bytes, block.data(), block.size());
  }
  known_crc32 = sum.crc32;
  return sum.crc32;
}

bool Origin::equals(const at::Tensor& tensor) const {
  const std::optional<Share> own = flat_values(tensor);
  if (!own || tensor.nbytes() != size) return false;
  const auto step = static_cast<int64_t>(kOriginBlock / tensor.element_size());
  std::string block;
  for (int64_t done = 0; done < own->values.numel(); done += step) {
    const at::Tensor values = own->values.slice(0, done, done + step).cpu();
    block.resize(values.nbytes());
    try {
      file->read(offset + (own->start + done) * tensor.element_size(), block.data(), block.size());
    } catch (const Error&) {
      return false;
    }
    if (std::memcmp(values.const_data_ptr(), block.data(), block.size()) != 0) return false;
  }
  return true;
}

std::vector<int64_t> block_checksums(const at::Tensor& tensor) {
  const std::optional<Share> own = flat_values(tensor);
  if (!own || own->values.numel() == 0) return {};
  // Each word is widened before it gets its factor. Otherwise two flipped signs would cancel.
  const int64_t width = tensor.element_size();
  const at::Tensor words = own->values.view(width == 1 ? at::kByte : (width == 2 ? at::kShort : at::kInt));
  const int64_t step = words.is_cpu() ? 1 << 15 : 1 << 20;  // For the cache, or for few launches.
  const at::Tensor factors = scrambled_numbers(std::min(step, words.numel()), words.device());
  std::vector<at::Tensor> sums;
  for (const at::Tensor& block : words.split(step)) sums.push_back(factors.slice(0, 0, block.numel()).mul(block).sum());
  const at::Tensor all = at::stack(sums).cpu();
  return {all.const_data_ptr<int64_t>(), all.const_data_ptr<int64_t>() + all.numel()};
}

void note_origin(const at::Tensor& tensor, std::shared_ptr<const Origin> origin) {
  const std::scoped_lock lock(provenances_mutex);
  provenance_for(tensor).origin = std::move(origin);
}

std::shared_ptr<const Origin> origin_of(const at::Tensor& tensor) {
  const std::scoped_lock lock(provenances_mutex);
  const auto found = provenances.find(id_of(tensor));
  return found != provenances.end() ? found->second.origin : nullptr;
}

void allow_mapping(const at::Tensor& tensor, uint64_t alignment) {
  const std::scoped_lock lock(provenances_mutex);
  provenance_for(tensor).alignment = alignment;
}

std::optional<uint64_t> mapping_alignment(const at::Tensor& tensor) {
  const std::scoped_lock lock(provenances_mutex);
  const auto found = provenances.find(id_of(tensor));
  return found != provenances.end() ? found->second.alignment : std::nullopt;
}

}  // namespace lockstep::detail
