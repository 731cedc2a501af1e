#pragma once

// What Lockstep needs of each library of codecs. Pixels are [height, width, channels] here, and as the file stores
// them: grey or RGB, with the opacity last if there is one, and not yet turned.

#include <memory>
#include <string>
#include <string_view>

#include <lockstep/data/image.h>

namespace lockstep::detail {

/// It refers to the file's bytes. Its functions throw an Error that says what is wrong with them.
class Decoder {
 public:
  virtual ~Decoder() = default;

  /// The region, in uint8 or uint16. It may be made smaller by a factor of up to `reduction`.
  [[nodiscard]] virtual at::Tensor decode(const Region& region, int64_t reduction) = 0;

  int64_t height = 0;
  int64_t width = 0;

  /// The TIFF structure of its EXIF data, or nothing.
  std::string exif;

 protected:
  /// Throws if there are too many pixels. Call it before allocating any.
  void set_size(int64_t rows, int64_t columns, const ImageOptions& options);
};

std::unique_ptr<Decoder> open_jpeg(std::string_view bytes, const ImageOptions& options);
std::unique_ptr<Decoder> open_png(std::string_view bytes, const ImageOptions& options);
std::unique_ptr<Decoder> open_webp(std::string_view bytes, const ImageOptions& options);

/// Of contiguous uint8 pixels.
std::string encode_png(const at::Tensor& pixels);

inline at::Tensor region_of(const at::Tensor& pixels, const Region& region) {
  return pixels.narrow(0, region.top, region.height).narrow(1, region.left, region.width);
}

}  // namespace lockstep::detail
