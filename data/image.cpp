#include <lockstep/data/image.h>

#include <algorithm>

#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/upsample_nearest2d.h>

#include <lockstep/core/file.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/data/images/encoded_image.h>
#include <lockstep/data/images/rgb_kernels.h>

namespace lockstep {

using detail::fail;

Image::Image(at::Tensor pixels) : pixels_(std::move(pixels)) {
  if (!pixels_.defined() || pixels_.dim() != 3 || pixels_.numel() == 0)
    fail("an image must be [channels, height, width], and not empty, but it is ", detail::describe(pixels_));
  region_ = {0, 0, pixels_.size(1), pixels_.size(2)};
}

Image Image::open(const std::filesystem::path& path, const ImageOptions& options) {
  constexpr uint64_t kMaxImageFileBytes = uint64_t{1} << 30U;
  std::string bytes;
  try {
    bytes = read_file(path, kMaxImageFileBytes);
  } catch (const Error& error) {
    throw ImageError(error.what());
  }
  return from_bytes(std::move(bytes), path.string(), options);
}

Image Image::from_bytes(std::string bytes, std::string name, const ImageOptions& options) {
  Image image;
  image.encoded_ = std::make_shared<detail::EncodedImage>(std::move(bytes), std::move(name), options);
  image.region_ = image.encoded_->whole();
  return image;
}

void Image::crop(const Region& region) {
  if (region.height < 1 || region.width < 1) fail("an image cannot be cropped to ", region.height, " x ", region.width);
  const int64_t below = height() - region.top - region.height;
  const int64_t right = width() - region.left - region.width;
  if (std::min({region.top, region.left, below, right}) < 0) {
    *this = Image(at::constant_pad_nd(pixels(), {-region.left, -right, -region.top, -below}));
  } else if (encoded_) {
    region_ = {region_.top + region.top, region_.left + region.left, region.height, region.width};
  } else {
    *this = Image(pixels_.narrow(1, region.top, region.height).narrow(2, region.left, region.width));
  }
}

void Image::resize(int64_t new_height, int64_t new_width, Interpolation interpolation) {
  if (new_height < 1 || new_width < 1) fail("an image cannot be resized to ", new_height, " x ", new_width);
  if (encoded_) *this = Image(encoded_->decode(region_, std::min(height() / new_height, width() / new_width)));
  if (new_height == height() && new_width == width()) return;
  if (interpolation == Interpolation::Bilinear) {
    if (const at::Tensor resized = detail::try_resizing(pixels_.permute({1, 2, 0}), new_height, new_width);
        resized.defined()) {
      *this = Image(resized.permute({2, 0, 1}));
      return;
    }
  }

  // LibTorch's fast kernel for uint8 takes a batch in channels-last, and none takes uint16.
  const bool is_deep = pixels_.scalar_type() == at::kUInt16;
  at::Tensor batch = pixels_.permute({1, 2, 0}).contiguous().unsqueeze(0).permute({0, 3, 1, 2});
  if (is_deep) batch = batch.to(at::kFloat);
  const std::array size{new_height, new_width};
  if (interpolation == Interpolation::Bilinear)
    batch = at::_upsample_bilinear2d_aa(batch, size, /*align_corners=*/false);
  if (interpolation == Interpolation::Bicubic) batch = at::_upsample_bicubic2d_aa(batch, size, /*align_corners=*/false);
  if (interpolation == Interpolation::Nearest) batch = at::upsample_nearest2d(batch, size);
  *this = Image((is_deep ? batch.round_().clamp_(0, UINT16_MAX).to(at::kUInt16) : batch)[0]);
}

const at::Tensor& Image::pixels() {
  if (encoded_) *this = Image(encoded_->decode(region_, 1));
  return pixels_;
}

at::Tensor read_image(const std::filesystem::path& path, const ImageOptions& options) {
  return Image::open(path, options).pixels().contiguous();
}

void write_png(const std::filesystem::path& path, const at::Tensor& image) {
  if (!image.defined() || image.scalar_type() != at::kByte || image.dim() != 3 || image.size(0) > 4 ||
      image.numel() == 0)
    fail("write_png needs uint8 [1 to 4 channels, height, width], but got ", detail::describe(image));
  write_file(path, detail::encode_png(image.cpu().permute({1, 2, 0}).contiguous()));
}

}  // namespace lockstep
