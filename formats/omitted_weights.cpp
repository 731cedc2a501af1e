#include <lockstep/formats/omitted_weights.h>

#include <unordered_map>

#include <lockstep/core/error.h>
#include <lockstep/core/large_tensor.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/formats/json.h>
#include <lockstep/formats/mapped_weights.h>
#include <lockstep/formats/weight_files.h>
#include <lockstep/torch_internals/tensors.h>
#include <lockstep/torch_internals/zip_reader.h>

namespace lockstep::detail {
namespace {

constexpr const char* kOmittedKey = "lockstep.omitted";
constexpr const char* kTiedKey = "lockstep.tied";

nlohmann::json json_at(const Safetensors& part, const char* key) {
  constexpr size_t kMostNesting = 3;
  const auto text = part.metadata.find(key);
  return text == part.metadata.end() ? nlohmann::json::object() : parse_json(text->second, kMostNesting);
}

at::ScalarType type_named(const std::string& name) {
  for (int8_t number = 0; number < static_cast<int8_t>(at::ScalarType::Undefined); ++number) {
    const auto type = static_cast<at::ScalarType>(number);
    if (name == type_name(type)) return type;
  }
  fail("it names the unknown type ", quote(name));
}

using Origins = std::map<std::string, std::shared_ptr<const Origin>>;

/// There are none in a file that cannot be read.
Origins origins_in(const std::filesystem::path& path) try {
  Origins origins;
  if (is_zip(path)) {
    const auto input = std::make_shared<const InputFile>(path);
    const auto file = std::make_shared<WeightFile>(input);
    const ZipReader archive(*input);
    for (const std::string& name : archive.names()) {
      if (!name.starts_with("data/")) continue;
      const ZipReader::Record record = archive.locate(name);
      origins[name] = std::make_shared<Origin>(file, name, record.offset, record.size);
    }
  } else {
    for (const auto& [name, tensor] : open_safetensors(path).tensors) origins[name] = origin_of(tensor);
  }
  return origins;
} catch (const Error&) {
  return {};
}

/// Finds omitted weights, and opens each file once.
class OriginFinder {
 public:
  explicit OriginFinder(std::vector<std::filesystem::path> files) : files_(std::move(files)) {}

  std::shared_ptr<const Origin> find(const std::string& name, const OmittedWeight& omitted) {
    std::vector<std::filesystem::path> paths = files_;
    paths.push_back(omitted.file);
    for (const std::filesystem::path& path : paths) {
      if (!opened_.contains(path)) opened_[path] = origins_in(path);
      const std::shared_ptr<const Origin>& origin = opened_[path][omitted.entry];
      if (omitted.is_in(origin.get())) return origin;
    }
    std::error_code ignored;
    fail(
        "the checkpoint does not hold the frozen ", quote(name), ", which came from ", quote(omitted.file.string()),
        ". That file ", exists(omitted.file, ignored) ? "no longer has those values" : "is gone",
        ". Put it back, load the model's weights from a copy first, or give a copy to lockstep export's --frozen-from");
  }

 private:
  std::vector<std::filesystem::path> files_;
  std::map<std::filesystem::path, Origins> opened_;
};

at::Tensor left_in_origin(const TensorLayout& layout, std::function<std::shared_ptr<const Origin>()> find) {
  return loaded_on_use(layout, at::kCPU, [layout, find = std::move(find)] {
    const std::shared_ptr<const Origin> origin = find();
    at::Tensor values = large_tensor(layout.sizes, layout.strides, layout.type);
    origin->file->read(origin->offset, values.data_ptr(), origin->size);
    return values;
  });
}

}  // namespace

OmittedWeight OmittedWeight::of(const at::Tensor& tensor, const Origin& origin) {
  return {TensorLayout::contiguous(tensor.scalar_type(), tensor.sizes()), origin.crc32(), origin.file->absolute_path(),
          origin.entry};
}

bool OmittedWeight::is_in(const Origin* origin) const {
  const bool is_there = origin != nullptr && origin->size == layout.numel() * c10::elementSize(layout.type) &&
                        origin->file->change().empty() && origin->crc32() == crc32;
  if (is_there) origin->file->keep_open();
  return is_there;
}

std::string encode_omitted(const OmittedWeights& omitted) {
  nlohmann::json object = nlohmann::json::object();
  for (const auto& [name, weight] : omitted) {
    object[name] = {{"type", type_name(weight.layout.type)},
                    {"shape", weight.layout.sizes},
                    {"crc32", weight.crc32},
                    {"file", weight.file.string()},
                    {"entry", weight.entry}};
  }
  return json_text(object);
}

void abridge(Safetensors& part, const std::string& omitted) {
  const nlohmann::json names = nlohmann::json::parse(omitted);
  if (!names.empty()) part.metadata[kOmittedKey] = omitted;
  std::unordered_map<TensorId, std::string> first_names;
  std::map<std::string, std::string> tied;
  for (const auto& [name, tensor] : part.tensors) {
    if (names.contains(name)) continue;
    if (const auto [first, is_first] = first_names.try_emplace(id_of(tensor), name); !is_first)
      tied[name] = first->second;
  }
  if (!tied.empty()) part.metadata[kTiedKey] = json_text(tied);
  std::erase_if(part.tensors,
                [&](const auto& entry) { return names.contains(entry.first) || tied.contains(entry.first); });
}

OmittedWeights omitted_from(const Safetensors& part) try {
  OmittedWeights omitted;
  const nlohmann::json object = json_at(part, kOmittedKey);
  for (const auto& [name, weight] : object.items()) {
    const std::vector<int64_t> shape = weight.at("shape");
    const at::ScalarType type = type_named(weight.at("type"));
    if (std::ranges::any_of(shape, [](int64_t size) { return size < 1; })) fail(quote(name), " has no valid shape");
    omitted[name] = {TensorLayout::contiguous(type, shape), weight.at("crc32"), weight.at("file").get<std::string>(),
                     weight.at("entry")};
  }
  return omitted;
} catch (const std::exception&) {
  fail("the checkpoint's list of the frozen weights that it leaves out is not valid: ", message_of());
}

Safetensors completed(Safetensors part, const Completion& completion) {
  const auto finder = std::make_shared<OriginFinder>(completion.files);
  for (const auto& entry : omitted_from(part)) {
    const std::string& name = entry.first;
    const OmittedWeight& omitted = entry.second;
    const at::Tensor target = completion.target ? completion.target(name) : at::Tensor();
    const bool fits = describe(target) == describe(omitted.layout.type, omitted.layout.sizes);
    const auto crc32 = [&] {
      return completion.known_crc32s.contains(name) ? completion.known_crc32s.at(name) : crc32_of({{name, target}});
    };
    const std::shared_ptr<const Origin> own = target.defined() ? origin_of(target) : nullptr;
    if (fits && (crc32() == omitted.crc32 || (completion.accepts_other && completion.accepts_other(name, omitted)))) {
      if (own) own->file->keep_open();  // For the run's best checkpoint, should the weight be trained later.
      part.tensors[name] = target;
      continue;
    }
    const auto find = [=] { return omitted.is_in(own.get()) ? own : finder->find(name, omitted); };
    const at::Tensor& tensor = part.tensors[name] = left_in_origin(omitted.layout, find);
    if (target.defined() && target.sizes() == tensor.sizes()) note_origin(tensor, find());
  }
  const nlohmann::json tied = json_at(part, kTiedKey);
  for (const auto& [name, first] : tied.items()) {
    if (!first.is_string() || !part.tensors.contains(first.get<std::string>()))
      fail("the checkpoint ties ", quote(name), " to a tensor that it lacks");
    part.tensors[name] = part.tensors.at(first.get<std::string>());
  }
  part.metadata.erase(kOmittedKey);
  part.metadata.erase(kTiedKey);
  return part;
}

}  // namespace lockstep::detail
