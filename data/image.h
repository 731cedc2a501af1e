#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include <ATen/core/Tensor.h>

#include <lockstep/core/error.h>

namespace lockstep {

struct ImageOptions {
  /// 1 for grey and 3 for RGB, in which what is transparent lies on `background`. 2 and 4 keep the opacity as the last.
  int64_t channels = 3;

  /// uint8, uint16 up to 65,535, or float32 up to 1. The latter two keep a file's 16 bits.
  at::ScalarType type = at::kByte;

  uint8_t background = 255;

  /// Whether it is turned as its EXIF orientation says.
  bool upright = true;

  /// A larger picture is refused before it is decoded.
  int64_t max_pixels = int64_t{1} << 27U;

  /// Lets a JPEG that is about to be made smaller be decoded at a half, a quarter or an eighth. That is much faster for
  /// large photos, and changes the result a little.
  bool decode_scaled = false;

  /// Reads a PNG of labels: one channel of the numbers that it stores, which are grey levels or a palette's indices. No
  /// `type` scales them, and the image is resized only by `Nearest`.
  bool mask = false;
};

struct Region {
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;
};

enum class Interpolation : uint8_t { Bilinear, Bicubic, Nearest };

/// A file is no picture that can be read. The message names it, and says why.
class ImageError : public Error {
 public:
  using Error::Error;
};

namespace detail {
class EncodedImage;
}

/// A picture on its way through transforms. A JPEG or WebP is decoded only when its pixels are needed, and then only
/// as far as it has not been cropped away.
class Image {
 public:
  /// `pixels` is [channels, height, width].
  explicit Image(at::Tensor pixels);

  /// A JPEG, PNG or WebP file, whatever its name. Of an animation, the first frame.
  static Image open(const std::filesystem::path& path, const ImageOptions& options = {});

  /// The same from a file's bytes. `name` is for messages.
  static Image from_bytes(std::string bytes, std::string name, const ImageOptions& options = {});

  [[nodiscard]] int64_t height() const { return region_.height; }
  [[nodiscard]] int64_t width() const { return region_.width; }

  /// What lies outside the picture becomes 0.
  void crop(const Region& region);

  /// As in Pillow: with antialiasing, or from the pixel that is nearest to each new one's centre.
  void resize(int64_t height, int64_t width, Interpolation interpolation = Interpolation::Bilinear);

  /// [channels, height, width], in any strides. It may share memory with the tensor that this was made from.
  const at::Tensor& pixels();

  /// Whether its pixels are labels, which no resize may blend. `apply_transforms` keeps this for an image that a
  /// transform replaces.
  bool is_mask = false;

 private:
  Image() = default;

  void set_pixels(at::Tensor pixels);

  std::shared_ptr<detail::EncodedImage> encoded_;
  Region region_;
  at::Tensor pixels_;
};

/// A JPEG, PNG or WebP file as a viewer shows it: [channels, height, width] and contiguous, by default RGB in uint8.
at::Tensor read_image(const std::filesystem::path& path, const ImageOptions& options = {});

/// A PNG of labels as int64 [height, width], which are its grey levels or its palette's indices.
at::Tensor read_mask(const std::filesystem::path& path);

/// The bytes of a PNG file of uint8 [channels, height, width].
std::string png_bytes(const at::Tensor& image);

/// Writes such a file, which appears only when it is whole.
void write_png(const std::filesystem::path& path, const at::Tensor& image);

}  // namespace lockstep
