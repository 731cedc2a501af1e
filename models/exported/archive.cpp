#include <lockstep/models/exported/archive.h>

#include <lockstep/core/error.h>
#include <lockstep/formats/json.h>

namespace lockstep::detail::exported {

std::string Archive::text(const std::string& name) const {
  const uint64_t size = size_of(name);
  if (size > kMaxJsonBytes)
    fail("its record ", quote(name), " has ", size, " bytes, past the limit of ", kMaxJsonBytes);
  std::string contents(size, '\0');
  read(name, contents.data());
  return contents;
}

nlohmann::json Archive::json(const std::string& name) const {
  const std::string contents = text(name);
  try {
    return parse_json(contents, kMaxJsonDepth);
  } catch (const Error& error) {
    fail("its record ", quote(name), " is damaged: ", error.what());
  }
}

}  // namespace lockstep::detail::exported
