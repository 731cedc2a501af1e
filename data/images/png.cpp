#include <png.h>

#include <array>
#include <vector>

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <lockstep/data/images/codecs.h>

namespace lockstep::detail {
namespace {

[[noreturn]] void fail_in_libpng(png_structp /*png*/, png_const_charp text) {
  fail("it is damaged: ", printable(text));
}

void take_bytes(png_structp png, png_bytep destination, size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (count > rest.size()) fail("it is cut short");
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(destination), count));
}

void check_mask(png_structp png, png_infop info, const ImageOptions& options) {
  if (png_get_channels(png, info) != 1)
    fail(
        "it has colours or an opacity, and a mask must have one number for each pixel. Save it in grey or with a "
        "palette");
  if (png_get_bit_depth(png, info) > 8 && options.type == at::kByte)
    fail("it is a mask of 16 bits, so set the option 'type' to uint16");
}

/// A PNG's rows depend on those above, and its orientation may follow them all. So it is decoded whole, at once.
class PngDecoder final : public Decoder {
 public:
  PngDecoder(std::string_view bytes, const ImageOptions& options) {
    png_structp png =
        png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, fail_in_libpng, [](png_structp, png_const_charp) {});
    png_infop info = png_create_info_struct(png);
    const auto destroy = c10::make_scope_exit([&] { png_destroy_read_struct(&png, &info, nullptr); });
    if (info == nullptr) throw std::bad_alloc();
    png_set_read_fn(png, &bytes, take_bytes);
    png_read_info(png, info);
    set_size(png_get_image_height(png, info), png_get_image_width(png, info), options);

    if (options.mask) check_mask(png, info, options);
    options.mask ? png_set_packing(png) : png_set_expand(png);
    options.type == at::kByte ? png_set_strip_16(png) : png_set_swap(png);
    png_set_interlace_handling(png);
    png_read_update_info(png, info);
    pixels_ = at::empty({height, width, png_get_channels(png, info)},
                        png_get_bit_depth(png, info) > 8 ? at::kUInt16 : at::kByte);
    std::vector<png_bytep> rows(height);
    for (size_t row = 0; row < rows.size(); ++row)
      rows[row] = static_cast<png_bytep>(pixels_.data_ptr()) + row * png_get_rowbytes(png, info);
    png_read_image(png, rows.data());
    try {
      png_read_end(png, info);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the pixels are whole, and viewers show them
    }

    png_uint_32 length = 0;
    if (png_bytep data = nullptr; png_get_eXIf_1(png, info, &length, &data) != 0) exif.assign(data, data + length);
  }

  at::Tensor decode(const Region& region, int64_t /*reduction*/) override { return region_of(pixels_, region); }

 private:
  at::Tensor pixels_;
};

}  // namespace

std::unique_ptr<Decoder> open_png(std::string_view bytes, const ImageOptions& options) {
  return std::make_unique<PngDecoder>(bytes, options);
}

std::string encode_png(const at::Tensor& pixels) {
  constexpr std::array<png_uint_32, 4> kFormats{PNG_FORMAT_GRAY, PNG_FORMAT_GA, PNG_FORMAT_RGB, PNG_FORMAT_RGBA};
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(pixels.size(1)),
                  .height = static_cast<png_uint_32>(pixels.size(0)),
                  .format = kFormats.at(pixels.size(2) - 1)};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&image, bytes.data(), &size, 0, pixels.const_data_ptr(), 0, nullptr) == 0)
    fail("cannot encode a PNG: ", image.message);
  bytes.resize(size);
  return bytes;
}

}  // namespace lockstep::detail
