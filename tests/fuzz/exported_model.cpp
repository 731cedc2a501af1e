// A libFuzzer target for the reader of exported models. `./run fuzz` builds and runs it.
// Any input must load, or be refused with an Error.

#include <caffe2/serialize/inline_container.h>
#include <sys/mman.h>

#include <map>
#include <random>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/models/exported/archive.h>
#include <lockstep/models/exported/model_file.h>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);  // NOLINT(readability-identifier-naming)

namespace {

using lockstep::detail::exported::Json;
using Records = std::map<std::string, std::string>;

/// A file in memory.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes) : file_(memfd_create("model", 0)) {
    if (!lockstep::detail::write_all(file_.get(), bytes)) std::abort();
  }

  [[nodiscard]] std::string path() const { return "/proc/self/fd/" + std::to_string(file_.get()); }

 private:
  lockstep::detail::Descriptor file_;
};

Records unpack(std::string_view bytes) {
  const MemoryFile memory(bytes);
  const lockstep::detail::InputFile file(memory.path());
  const lockstep::detail::exported::Archive archive(file);
  Records records;
  for (const std::string& name : archive.names()) records[name] = archive.text(name);
  return records;
}

std::string pack(const Records& records) {
  std::string bytes;
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  for (const auto& [name, contents] : records) {
    if (!name.starts_with(".data/")) writer.writeRecord(name, contents.data(), contents.size());
  }
  writer.writeEndOfFile();
  return bytes;
}

void list_parts(Json& json, std::vector<Json*>& parts) {
  parts.push_back(&json);
  if (!json.is_structured()) return;
  for (Json& part : json) list_parts(part, parts);
}

/// Replaces one part with another of the same file, or changes a number or a text, or drops an element.
std::string mutated_json(const std::string& text, std::minstd_rand& random) {
  Json json = Json::parse(text);
  std::vector<Json*> parts;
  list_parts(json, parts);
  Json& part = *parts[random() % parts.size()];
  if (random() % 4 == 0) {
    part = Json(*parts[random() % parts.size()]);
  } else if (part.is_string()) {
    auto string = part.get<std::string>();
    const size_t length = string.size();
    string.resize(length + 32);
    string.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(string.data()), length, string.size()));
    part = string;
  } else if (part.is_structured() && !part.empty()) {
    part.erase(std::next(part.begin(), static_cast<int64_t>(random() % part.size())));
  } else {
    part = (static_cast<int64_t>(random() % 16) - 2) * (int64_t{1} << (random() % 4 == 0 ? random() % 60 : 0));
  }
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, bugprone-empty-catch): libFuzzer's names, and a refusal is a pass

/// A change to the bytes almost never gets past the checksums, so most changes are made within a record.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  try {
    Records records = unpack({reinterpret_cast<const char*>(data), size});
    const std::array names{"models/model.json", "models/model.json", "data/weights/model_weights_config.json"};
    std::string& record = records.at(names.at(random() % (names.size() + 1)));
    record = mutated_json(record, random);
    if (const std::string bytes = pack(records); bytes.size() <= most)
      return bytes.copy(reinterpret_cast<char*>(data), most);
  } catch (const std::exception&) {
  }
  return LLVMFuzzerMutate(data, size, most);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const MemoryFile file({reinterpret_cast<const char*>(data), size});
  try {
    const auto mode = static_cast<lockstep::BatchNormMode>(size % 3);
    lockstep::detail::exported::read_model_file(file.path(), {.batch_norm = mode}, /*with_values=*/true);
  } catch (const lockstep::Error&) {
  }
  return 0;
}

// NOLINTEND(readability-identifier-naming, bugprone-empty-catch)
