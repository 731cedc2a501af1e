#include <lockstep/models/exported/stored_tensors.h>

#include <algorithm>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <lockstep/core/blocks.h>
#include <lockstep/core/error.h>
#include <lockstep/core/large_tensor.h>
#include <lockstep/formats/mapped_weights.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail::exported {
namespace {

int64_t fixed_count(const Size& size) {
  if (!size.is_fixed || size.example < 0) fail("it is damaged: a stored tensor has a size that is not a count");
  return *size.example;
}

std::vector<int64_t> fixed_counts(const std::vector<Size>& sizes) {
  std::vector<int64_t> counts;
  std::ranges::transform(sizes, std::back_inserter(counts), fixed_count);
  return counts;
}

class TensorReader {
 public:
  TensorReader(const Archive& archive, bool with_values)
      : archive_(archive), input_(std::make_shared<InputFile>(archive.file())), with_values_(with_values) {}

  at::Tensor read(const std::string& name, const std::string& record, const TensorMeta& meta, bool is_parameter) {
    const std::vector<int64_t> sizes = fixed_counts(meta.sizes);
    const std::vector<int64_t> strides = fixed_counts(meta.strides);
    const int64_t offset = fixed_count(meta.offset);
    at::Tensor tensor = at::empty_strided(sizes, strides, at::device(at::kMeta).dtype(meta.type));
    if (tensor.numel() == 0) return with_values_ ? at::empty(sizes, meta.type) : tensor;

    const uint64_t held = archive_.size_of(record);
    const size_t needed = storage_bytes_for(sizes, strides, offset, meta.type);
    if (needed > held || (is_parameter && std::cmp_greater(tensor.numel(), held))) {
      fail(held == 0 ? "it was exported from a model without weights: " : "it is damaged: ", quote(name),
           " needs more than the ", held, " bytes of its record");
    }
    const std::string identity =
        concat(record, ' ', meta.type, ' ', tensor.sizes(), tensor.strides(), offset, ' ', is_parameter);
    if (const auto tied = tensors_.find(identity); tied != tensors_.end()) return tied->second;

    if (sharded_.contains(record)) {
      fail(quote(sharded_[record]), " and ", quote(name),
           " are separate tensors that share memory, so the first cannot be sharded. Tie them, or clone one");
    }
    const bool is_whole_parameter = is_parameter && with_values_ && tensor.nbytes() == held;
    const std::shared_ptr<const Origin> origin = is_whole_parameter ? origin_at(record) : nullptr;
    const at::Tensor& bytes = bytes_of(record, meta.requires_grad || block_taker != nullptr ? nullptr : origin);
    if (with_values_) {
      if (meta.type == at::kBool) bytes.clamp_max_(1);  // Any other byte is undefined behaviour.
      tensor = at::empty({0}, meta.type).set_(bytes.storage(), offset, sizes, strides);
    }
    if (origin) note_origin(tensor, origin);
    if (is_whole_parameter && block_taker != nullptr) {
      (*block_taker)({{name, tensor}});
      records_[record].reset();
      sharded_[record] = name;
    }
    return tensors_[identity] = tensor;
  }

 private:
  [[nodiscard]] std::shared_ptr<const Origin> origin_at(const std::string& record) const {
    const auto [offset, size, crc32] = archive_.locate(record);
    const auto origin = std::make_shared<Origin>(file_, record, offset, size);
    origin->known_crc32 = crc32;  // Reading the record verifies it.
    return origin;
  }

  /// They are mapped from `origin`, if there is one that suits that.
  const at::Tensor& bytes_of(const std::string& record, const std::shared_ptr<const Origin>& origin) {
    const auto [entry, is_new] = records_.try_emplace(record);
    if (!is_new) return entry->second;
    const uint64_t size = archive_.size_of(record);
    total_bytes_ += size;
    if (total_bytes_ > archive_.file().size()) fail("it is damaged: its records overlap");
    if (with_values_) entry->second = large_tensor({static_cast<int64_t>(size)}, {1}, at::kByte);
    const bool is_mapped = origin && map_origin(entry->second, origin, kUsualAlignment);
    archive_.read(record, with_values_ && !is_mapped ? entry->second.data_ptr() : nullptr);
    return entry->second;
  }

  const Archive& archive_;
  std::shared_ptr<const InputFile> input_;
  std::shared_ptr<const WeightFile> file_ = std::make_shared<WeightFile>(input_);
  bool with_values_;
  uint64_t total_bytes_ = 0;
  std::map<std::string, at::Tensor> records_;
  std::map<std::string, at::Tensor> tensors_;
  std::map<std::string, std::string> sharded_;  ///< The parameter that each such record has become.
};

}  // namespace

StoredTensors read_tensors(const Archive& archive, const std::string& folder, const std::string& config,
                           bool with_values, std::vector<std::string>& problems) {
  const Json listing = archive.json(folder + config);
  TensorReader reader(archive, with_values);
  StoredTensors tensors;
  for (const auto& [name, entry] : listing.at("config").get_ref<const Json::object_t&>()) {
    check_name_length(name);
    if (entry.at("use_pickle").get<bool>()) {
      problems.push_back(quote(name) +
                         " is pickled, as tensor subclasses and custom objects are. Make it a plain tensor");
      continue;
    }
    const TensorMeta meta = tensor_meta_of(entry.at("tensor_meta"));
    if (meta.layout != at::kStrided) {
      problems.push_back(quote(name) + " is sparse. Make it dense");
      continue;
    }
    const bool is_parameter = entry.at("is_param").get<bool>();
    const at::Tensor tensor = reader.read(name, folder + name_of(entry.at("path_name")), meta, is_parameter);
    if (is_parameter && meta.requires_grad) tensor.requires_grad_();
    tensors[name] = {tensor, is_parameter, meta.device};
  }
  return tensors;
}

}  // namespace lockstep::detail::exported
