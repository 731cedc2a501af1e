#pragma once

#include <memory>
#include <string>

#include <lockstep/data/images/codecs.h>

namespace lockstep::detail {

/// A picture file in memory, as a viewer shows it. Its functions throw ImageError if the file is at fault.
class EncodedImage {
 public:
  EncodedImage(std::string bytes, std::string name, const ImageOptions& options);

  [[nodiscard]] Region whole() const;

  /// [channels, height, width], in channels-last. If the options allow, it is smaller by a factor of up to `reduction`.
  [[nodiscard]] at::Tensor decode(Region region, int64_t reduction);

 private:
  /// How the stored pixels become upright: first the one, and then the others.
  struct Turn {
    bool transposes = false;
    bool flips_rows = false;
    bool flips_columns = false;
  };

  [[noreturn]] void fail_on_file(const Error& cause) const;

  std::string bytes_;
  std::string name_;
  ImageOptions options_;
  std::unique_ptr<Decoder> decoder_;
  Turn turn_;
};

}  // namespace lockstep::detail
