// A libFuzzer target for the safetensors and manifest readers. `./run fuzz` builds and runs it.
// Any input must be refused with an Error, or else survive a round trip.

#include <cstdlib>

#include <zlib.h>

#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/formats/json.h>
#include <lockstep/formats/safetensors.h>

namespace {

using namespace lockstep::detail;

void check_safetensors(std::string_view bytes) {
  const std::string rewritten = EncodedSafetensors(decode_safetensors(bytes)).bytes();
  if (EncodedSafetensors(decode_safetensors(rewritten)).bytes() != rewritten) std::abort();
}

void check_manifest(std::string_view text) {
  const Manifest manifest = decode_manifest(text);
  if (decode_manifest(encode_manifest(manifest)) != manifest) std::abort();
}

/// A mutation almost never keeps a manifest's checksum or a header's length right, so the input is also tried with
/// those supplied.
void check_as_header(std::string_view text) {
  const uint64_t length = std::min(text.find('\0'), text.size());
  check_safetensors(std::string(reinterpret_cast<const char*>(&length), sizeof(length)) += text);
}

void check_with_checksum(std::string_view text) {
  nlohmann::json object = parse_json(text, 8);
  if (!object.is_object()) return;
  object.erase("crc32");
  const std::string compact = object.dump();
  object["crc32"] = crc32_z(0, reinterpret_cast<const Bytef*>(compact.data()), compact.size());
  check_manifest(object.dump());
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  for (const auto check : {check_safetensors, check_as_header, check_manifest, check_with_checksum}) {
    try {
      check({reinterpret_cast<const char*>(data), size});
    } catch (const lockstep::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a pass
    }
  }
  return 0;
}
