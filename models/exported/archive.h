#pragma once

#include <nlohmann/json.hpp>

#include <lockstep/torch_internals/zip_reader.h>

namespace lockstep::detail::exported {

inline constexpr uint64_t kMaxJsonBytes = uint64_t{64} << 20U;
inline constexpr size_t kMaxJsonDepth = 128;

/// The records of a `.pt2` file.
class Archive : public ZipReader {
 public:
  using ZipReader::ZipReader;

  [[nodiscard]] std::string text(const std::string& name) const;
  [[nodiscard]] nlohmann::json json(const std::string& name) const;
};

}  // namespace lockstep::detail::exported
