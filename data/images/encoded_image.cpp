#include <lockstep/data/images/encoded_image.h>

#include <array>
#include <limits>

#include <ATen/ops/empty.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/data/file_names.h>

namespace lockstep::detail {
namespace {

/// From 1 to 8. As viewers do, it takes data that makes no sense for none.
int orientation_in(std::string_view exif) {
  constexpr uint64_t kOrientationTag = 0x112;
  constexpr uint64_t kEntryBytes = 12;
  constexpr std::string_view kPrefix("Exif\0\0", 6);
  if (exif.starts_with(kPrefix)) exif.remove_prefix(kPrefix.size());
  const auto number = [&](uint64_t offset, uint64_t length) {
    uint64_t value = 0;
    for (uint64_t place = 0; place < length && offset + length <= exif.size(); ++place)
      value = value << 8U | static_cast<uint8_t>(exif[offset + (exif[0] == 'M' ? place : length - 1 - place)]);
    return value;
  };
  const uint64_t directory = number(4, 4);
  for (uint64_t index = 0; index < number(directory, 2); ++index) {
    const uint64_t entry = directory + 2 + index * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    constexpr uint64_t kLongType = 4;
    const uint64_t value = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

std::unique_ptr<Decoder> open_by_content(std::string_view bytes, const ImageOptions& options) {
  const std::string_view kind = picture_kind(bytes);
  if (kind == "PNG") return open_png(bytes, options);
  if (options.mask && !kind.empty()) fail("it is ", kind, ", and a mask must be a PNG, in grey or with a palette");
  if (kind == "JPEG") return open_jpeg(bytes, options);
  if (kind == "WebP") return open_webp(bytes, options);
  if (!kind.empty()) fail("it is ", kind, ", not JPEG, PNG or WebP. Convert it to one of those");
  if (bytes.empty()) fail("it is empty");
  if (bytes.starts_with("version https:")) fail("it is a Git LFS pointer. Fetch the real file with 'git lfs pull'");
  fail("it is not JPEG, PNG or WebP. If it is another kind of picture, convert it to one of those");
}

/// With Pillow's weights for grey.
template <class Sample>
at::Tensor with_channels(const at::Tensor& stored, const ImageOptions& options) {
  constexpr uint64_t kFull = std::numeric_limits<Sample>::max();
  const int64_t given = stored.size(2);
  const int64_t wanted = options.channels;
  const uint64_t background = options.background * (kFull / UINT8_MAX);
  at::Tensor result = at::empty({stored.size(0), stored.size(1), wanted}, stored.options());
  auto* out = result.data_ptr<Sample>();
  for (int64_t row = 0; row < stored.size(0); ++row) {
    const Sample* in = stored.const_data_ptr<Sample>() + row * stored.stride(0);
    for (const Sample* end = in + stored.size(1) * given; in != end; in += given) {
      const uint64_t opacity = given % 2 == 0 ? in[given - 1] : kFull;
      std::array<uint64_t, 3> colour{in[0], in[given > 2 ? 1 : 0], in[given > 2 ? 2 : 0]};
      if (wanted % 2 == 1 && opacity != kFull) {
        for (uint64_t& part : colour) part = (part * opacity + background * (kFull - opacity) + kFull / 2) / kFull;
      }
      if (wanted <= 2) colour[0] = (colour[0] * 19595 + colour[1] * 38470 + colour[2] * 7471 + 0x8000) >> 16U;
      for (int64_t part = 0; part < (wanted > 2 ? 3 : 1); ++part) *out++ = static_cast<Sample>(colour[part]);
      if (wanted % 2 == 0) *out++ = static_cast<Sample>(opacity);
    }
  }
  return result;
}

}  // namespace

void Decoder::set_size(int64_t rows, int64_t columns, const ImageOptions& options) {
  if (rows * columns > options.max_pixels)
    fail("it has ", columns, " x ", rows, " pixels, past the limit of ", options.max_pixels, " that max_pixels sets");
  height = rows;
  width = columns;
}

EncodedImage::EncodedImage(std::string bytes, std::string name, const ImageOptions& options)
    : bytes_(std::move(bytes)), name_(std::move(name)), options_(options) {
  if (options.channels < 1 || options.channels > 4) fail("an image has 1 to 4 channels, not ", options.channels);
  if (options.type != at::kByte && options.type != at::kUInt16 && options.type != at::kFloat)
    fail("an image is read as uint8, uint16 or float32, not ", type_name(options.type));
  try {
    decoder_ = open_by_content(bytes_, options);
  } catch (const Error& error) {
    fail_on_file(error);
  }
  const int code = options.upright ? orientation_in(decoder_->exif) : 1;
  turn_ = {code >= 5, code == 3 || code == 4 || code >= 7, code == 2 || code == 3 || code == 6 || code == 7};
}

Region EncodedImage::whole() const {
  return turn_.transposes ? Region{0, 0, decoder_->width, decoder_->height}
                          : Region{0, 0, decoder_->height, decoder_->width};
}

at::Tensor EncodedImage::decode(Region region, int64_t reduction) try {
  if (turn_.flips_rows) region.top = whole().height - region.top - region.height;
  if (turn_.flips_columns) region.left = whole().width - region.left - region.width;
  if (turn_.transposes) region = {region.left, region.top, region.width, region.height};

  at::Tensor pixels = decoder_->decode(region, options_.decode_scaled ? reduction : 1);
  const bool is_deep = pixels.scalar_type() == at::kUInt16;
  if (!options_.mask && pixels.size(2) != options_.channels)
    pixels = is_deep ? with_channels<uint16_t>(pixels, options_) : with_channels<uint8_t>(pixels, options_);
  const bool is_scaled = options_.type != at::kByte && !options_.mask;
  if (options_.type != at::kByte) pixels = pixels.to(at::kFloat);
  if (is_scaled) pixels.div_(is_deep ? UINT16_MAX : UINT8_MAX);

  if (turn_.transposes) pixels = pixels.transpose(0, 1).contiguous();
  if (turn_.flips_rows) pixels = pixels.flip(0);
  if (turn_.flips_columns) pixels = pixels.flip(1);
  if (options_.type == at::kUInt16) pixels = (is_scaled ? pixels.mul_(UINT16_MAX).round_() : pixels).to(at::kUInt16);
  return pixels.permute({2, 0, 1});
} catch (const Error& error) {
  fail_on_file(error);
}

void EncodedImage::fail_on_file(const Error& cause) const {
  throw ImageError("cannot read the image ", quote(name_), ": ", cause.what());
}

}  // namespace lockstep::detail
