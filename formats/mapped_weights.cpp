#include <lockstep/formats/mapped_weights.h>

#include <zlib.h>

#include <lockstep/core/error.h>
#include <lockstep/core/mapping.h>
#include <lockstep/torch_internals/tensor_memory.h>

namespace lockstep::detail {
namespace {

/// Each mapping has a copy, and so they are counted.
const std::shared_ptr<char>& mapping_token() {
  static const auto token = std::make_shared<char>();
  return token;
}

struct MappedOrigin {
  std::shared_ptr<const Origin> origin;
  std::shared_ptr<const InputFile> input;
  std::shared_ptr<char> start;
  std::shared_ptr<char> token = mapping_token();
};

bool suits_mapping(const at::Tensor& tensor, const Origin& origin, uint64_t alignment) {
  constexpr uint64_t kLeastBytes = uint64_t{64} << 10U;  // A process may have only some 65,000 mappings.
  return origin.size >= kLeastBytes && origin.offset % alignment == 0 && has_own_memory(tensor) &&
         tensor.nbytes() == origin.size;
}

uint32_t crc32_of_one(const at::Tensor& tensor) {
  if (const Origin* const origin = untouched_origin(tensor)) return origin->crc32();
  await_arrival(tensor);
  const at::Tensor plain = with_memory(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous());
  return static_cast<uint32_t>(crc32_z(0, static_cast<const Bytef*>(plain.const_data_ptr()), plain.nbytes()));
}

}  // namespace

bool map_origin(const at::Tensor& tensor, const std::shared_ptr<const Origin>& origin, uint64_t alignment) {
  const std::shared_ptr<const InputFile> input = origin->file->open();
  if (!input || !suits_mapping(tensor, *origin, alignment)) return false;
  const std::shared_ptr<char> start = map_privately(*input, origin->offset, origin->size, /*is_writable=*/true);
  if (start) replace_memory(tensor, start.get(), MappedOrigin{origin, input, start});
  return start != nullptr;
}

void map_if_unchanged(const at::Tensor& tensor) {
  const std::shared_ptr<const Origin> origin = origin_of(tensor);
  const std::optional<uint64_t> alignment = mapping_alignment(tensor);
  if (!origin || !alignment || !suits_mapping(tensor, *origin, *alignment)) return;
  if (untouched_origin(tensor) != origin.get() && origin->equals(tensor)) map_origin(tensor, origin, *alignment);
}

const Origin* untouched_origin(const at::Tensor& tensor) {
  const auto* const mapped = memory_owner<MappedOrigin>(tensor);
  const bool is_whole = mapped != nullptr && has_own_memory(tensor) && !tensor.is_conj() && !tensor.is_neg();
  return is_whole && !may_have_written(mapped->start.get(), mapped->origin->size) ? mapped->origin.get() : nullptr;
}

uint32_t crc32_of(const TensorMap& tensors) {
  uLong crc = 0;
  for (const auto& [name, tensor] : tensors)
    crc = crc32_combine(crc, crc32_of_one(tensor), static_cast<z_off_t>(tensor.nbytes()));
  return static_cast<uint32_t>(crc);
}

uint32_t crc32_term_of_share(const at::Tensor& tensor) {
  const Share share = share_of(tensor).value();
  if (share.is_repeat) return 0;
  const int64_t bytes_after = (tensor.numel() - share.start - share.values.numel()) * tensor.element_size();
  return static_cast<uint32_t>(crc32_combine(crc32_of_one(share.values), 0, std::max<z_off_t>(bytes_after, 0)));
}

bool is_anything_mapped() {
  return mapping_token().use_count() > 1;
}

MappedFiles::MappedFiles(const std::vector<NamedTensor>& tensors) {
  if (!is_anything_mapped()) return;
  for (const auto& [name, tensor] : tensors) add(tensor);
}

MappedFiles::MappedFiles(const TensorMap& tensors) {
  for (const auto& [name, tensor] : tensors) add(tensor);
}

void MappedFiles::add(const at::Tensor& tensor) {
  if (const auto* const mapped = memory_owner<MappedOrigin>(tensor))
    files_.try_emplace(mapped->origin->file, mapped->input);
}

void MappedFiles::check() const {
  for (const auto& [file, input] : files_) {
    const std::string change = file->change();
    if (change.empty()) continue;
    fail(quote(file->path().string()), ' ', change, " while the model's frozen weights were mapped from it, so they ",
         "may have changed. Earlier checkpoints are intact: resume with a file that has the same frozen weights. To ",
         "replace a file that is in use, write another and rename it, and on a network file system leave it alone");
  }
}

}  // namespace lockstep::detail
