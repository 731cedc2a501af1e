#include <lockstep/data/image.h>

#include <unistd.h>

#include <algorithm>
#include <span>

#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include <lockstep/core/file.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/data/images/encoded_image.h>
#include <lockstep/data/images/rgb_kernels.h>

namespace lockstep {

using detail::fail;

namespace {

constexpr uint64_t kMaxImageFileBytes = uint64_t{1} << 30U;

/// Whether the file itself is why it could not be read. A disk or a mount that fails is no reason to skip a sample.
bool is_at_fault(const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (status.type() == fs::file_type::not_found) return fs::is_directory(fs::absolute(path).parent_path(), error);
  if (error) return false;
  return !fs::is_regular_file(status) || (access(path.c_str(), R_OK) != 0 && errno == EACCES) ||
         (fs::file_size(path, error) > kMaxImageFileBytes && !error);
}

/// The pixel under each new one's centre. Adding up the steps gives Pillow's rounding too.
at::Tensor nearest_places(int64_t size, int64_t new_size, at::Device device) {
  const at::Tensor places = at::empty({new_size}, at::kLong);
  const double step = static_cast<double>(size) / static_cast<double>(new_size);
  double centre = step / 2;
  for (int64_t& place : std::span(places.mutable_data_ptr<int64_t>(), new_size)) {
    place = std::min(static_cast<int64_t>(centre), size - 1);
    centre += step;
  }
  return places.to(device);
}

}  // namespace

Image::Image(at::Tensor pixels) {
  set_pixels(std::move(pixels));
}

void Image::set_pixels(at::Tensor pixels) {
  encoded_.reset();
  pixels_ = std::move(pixels);
  if (!pixels_.defined() || pixels_.dim() != 3 || pixels_.numel() == 0)
    fail("an image must be [channels, height, width], and not empty, but it is ", detail::describe(pixels_));
  region_ = {0, 0, pixels_.size(1), pixels_.size(2)};
}

Image Image::open(const std::filesystem::path& path, const ImageOptions& options) {
  std::string bytes;
  try {
    bytes = read_file(path, kMaxImageFileBytes);
  } catch (const Error& error) {
    if (!is_at_fault(path)) throw;
    throw ImageError(error.what());
  }
  return from_bytes(std::move(bytes), path.string(), options);
}

Image Image::from_bytes(std::string bytes, std::string name, const ImageOptions& options) {
  Image image;
  image.encoded_ = std::make_shared<detail::EncodedImage>(std::move(bytes), std::move(name), options);
  image.region_ = image.encoded_->whole();
  image.is_mask = options.mask;
  return image;
}

void Image::crop(const Region& region) {
  if (region.height < 1 || region.width < 1) fail("an image cannot be cropped to ", region.height, " x ", region.width);
  const int64_t below = height() - region.top - region.height;
  const int64_t right = width() - region.left - region.width;
  if (std::min({region.top, region.left, below, right}) < 0) {
    set_pixels(at::constant_pad_nd(pixels(), {-region.left, -right, -region.top, -below}));
  } else if (encoded_) {
    region_ = {region_.top + region.top, region_.left + region.left, region.height, region.width};
  } else {
    set_pixels(pixels_.narrow(1, region.top, region.height).narrow(2, region.left, region.width));
  }
}

void Image::resize(int64_t new_height, int64_t new_width, Interpolation interpolation) {
  if (new_height < 1 || new_width < 1) fail("an image cannot be resized to ", new_height, " x ", new_width);
  if (encoded_) set_pixels(encoded_->decode(region_, std::min(height() / new_height, width() / new_width)));
  if (new_height == height() && new_width == width()) return;
  if (is_mask) interpolation = Interpolation::Nearest;
  if (interpolation == Interpolation::Bilinear) {
    if (const at::Tensor resized = detail::try_resizing(pixels_.permute({1, 2, 0}), new_height, new_width);
        resized.defined()) {
      set_pixels(resized.permute({2, 0, 1}));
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
  if (interpolation == Interpolation::Nearest) {
    batch = batch.permute({0, 2, 3, 1})
                .index_select(1, nearest_places(height(), new_height, batch.device()))
                .index_select(2, nearest_places(width(), new_width, batch.device()))
                .permute({0, 3, 1, 2});
  }
  set_pixels((is_deep ? batch.round_().clamp_(0, UINT16_MAX).to(at::kUInt16) : batch)[0]);
}

const at::Tensor& Image::pixels() {
  if (encoded_) set_pixels(encoded_->decode(region_, 1));
  return pixels_;
}

at::Tensor read_image(const std::filesystem::path& path, const ImageOptions& options) {
  return Image::open(path, options).pixels().contiguous();
}

at::Tensor read_mask(const std::filesystem::path& path) {
  return read_image(path, {.type = at::kFloat, .mask = true})[0].to(at::kLong);
}

std::string png_bytes(const at::Tensor& image) {
  if (!image.defined() || image.scalar_type() != at::kByte || image.dim() != 3 || image.size(0) > 4 ||
      image.numel() == 0)
    fail("a PNG needs uint8 [1 to 4 channels, height, width], but got ", detail::describe(image));
  return detail::encode_png(image.cpu().permute({1, 2, 0}).contiguous());
}

void write_png(const std::filesystem::path& path, const at::Tensor& image) {
  write_file(path, png_bytes(image));
}

}  // namespace lockstep
