#include <lockstep/formats/weight_origin.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/torch_internals/tensor_memory.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

constexpr uint64_t kOriginBlock = uint64_t{4} << 20U;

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

}  // namespace

WeightFile::WeightFile(InputFile file) : InputFile(std::move(file)), absolute_path_(absolute(path())) {
  if (fstat(descriptor(), &status_) != 0) fail_with_errno("cannot open ", quote(path().string()));
  const std::scoped_lock lock(provenances_mutex);
  // This closes the files whose tensors are all gone.
  std::erase_if(provenances, [](const auto& entry) { return entry.second.tensor.is_gone(); });
}

bool WeightFile::may_be_pruned() const {
  std::error_code ignored;
  const std::filesystem::path folder = canonical(absolute_path_, ignored).parent_path();
  return exists(part_path(folder, kEnginePart), ignored) ||
         exists(part_path(folder.parent_path(), kEnginePart), ignored);
}

bool WeightFile::is_unchanged() const {
  struct stat now{};
  return fstat(descriptor(), &now) == 0 && is_same_version(now, status_);
}

bool WeightFile::is_in_place() const {
  struct stat now{};
  return stat(absolute_path_.c_str(), &now) == 0 && is_same_version(now, status_);
}

uint32_t Origin::crc32() const {
  if (known_crc32 >= 0) return static_cast<uint32_t>(known_crc32);
  FileSum sum;
  for (std::string block; sum.bytes < size; sum.extend(block)) {
    block.resize(std::min(kOriginBlock, size - sum.bytes));
    file->read(offset + sum.bytes, block.data(), block.size());
  }
  if (!file->is_unchanged()) fail(quote(file->path().string()), " was written to while its weights were being read");
  known_crc32 = sum.crc32;
  return sum.crc32;
}

bool Origin::equals(const at::Tensor& tensor) const {
  const bool is_plain = tensor.layout() == at::kStrided && tensor.is_contiguous() && !tensor.is_quantized() &&
                        !tensor.is_conj() && !tensor.is_neg();
  if (!is_plain || tensor.nbytes() != size || !file->is_unchanged()) return false;
  await_arrival(tensor);
  const std::optional<Share> share = share_of(tensor);
  const at::Tensor values = share ? share->values : with_memory(tensor).detach().view(-1);
  const uint64_t start = offset + (share ? share->start * tensor.element_size() : 0);
  const auto step = static_cast<int64_t>(kOriginBlock / values.element_size());
  std::string block;
  for (int64_t done = 0; done < values.numel(); done += step) {
    const at::Tensor own = values.slice(0, done, done + step).cpu();
    block.resize(own.nbytes());
    try {
      file->read(start + done * values.element_size(), block.data(), block.size());
    } catch (const Error&) {
      return false;  // It has been cut short meanwhile.
    }
    if (std::memcmp(own.const_data_ptr(), block.data(), block.size()) != 0) return false;
  }
  return file->is_unchanged();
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
