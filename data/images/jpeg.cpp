#include <jpeglib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <vector>

#include <ATen/ops/empty.h>
// It needs the header above.
#include <jerror.h>

#include <lockstep/data/images/codecs.h>

namespace lockstep::detail {
namespace {

[[noreturn]] void fail_in_libjpeg(j_common_ptr state) {
  std::array<char, JMSG_LENGTH_MAX> text{};
  state->err->format_message(state, text.data());
  fail("it is damaged, or a JPEG of a rare kind: ", printable(text.data()));
}

/// libjpeg only warns where it makes pixels up.
void judge_warning(j_common_ptr state, int level) {
  const int code = state->err->msg_code;
  if (level < 0 && (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC))
    fail_in_libjpeg(state);
}

/// Owns libjpeg's state, which an exception may leave at any point.
struct Decompression : jpeg_decompress_struct {
  Decompression() : jpeg_decompress_struct{} {
    err = jpeg_std_error(&errors);
    errors.error_exit = fail_in_libjpeg;
    errors.emit_message = judge_warning;
    jpeg_create_decompress(this);
  }
  Decompression(const Decompression&) = delete;
  Decompression& operator=(const Decompression&) = delete;
  ~Decompression() { jpeg_destroy_decompress(this); }

  jpeg_error_mgr errors{};
};

/// Adobe's programs store the inks inverted.
at::Tensor inks_as_rgb(const at::Tensor& inks, bool is_inverted) {
  const at::Tensor light = (is_inverted ? inks : inks.bitwise_not()).to(at::kFloat);
  return light.narrow(2, 0, 3).mul(light.narrow(2, 3, 1)).div_(UINT8_MAX).round_().to(at::kByte);
}

class JpegDecoder final : public Decoder {
 public:
  JpegDecoder(std::string_view bytes, const ImageOptions& options)
      : bytes_(bytes), wants_colour_(options.channels > 2) {
    jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, UINT16_MAX);
    read_header();
    set_size(jpeg_.image_height, jpeg_.image_width, options);
    for (jpeg_saved_marker_ptr marker = jpeg_.marker_list; marker != nullptr && exif.empty(); marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with("Exif")) exif = data;
    }
    if (bytes.substr(bytes.size() - jpeg_.src->bytes_in_buffer).rfind("\xFF\xD9") != std::string_view::npos) return;
    // Some whole files lack their end marker too. Only decoding all tells them apart, and only if they have one scan.
    if (jpeg_has_multiple_scans(&jpeg_) != 0) fail("it is cut short");
    static_cast<void>(decode({0, 0, height, width}, 1));
  }

  at::Tensor decode(const Region& wanted, int64_t reduction) override {
    if (std::exchange(is_used_, true)) read_header();
    const bool has_inks = jpeg_.jpeg_color_space == JCS_CMYK || jpeg_.jpeg_color_space == JCS_YCCK;
    jpeg_.out_color_space = has_inks ? JCS_CMYK : (wants_colour_ || jpeg_.num_components > 1 ? JCS_RGB : JCS_GRAYSCALE);
    jpeg_.scale_num = 1;
    jpeg_.scale_denom = std::bit_floor(static_cast<unsigned>(std::clamp<int64_t>(reduction, 1, DCTSIZE)));
    const int64_t factor = jpeg_.scale_denom;
    const auto nearest = [&](int64_t place) { return (place + (factor - 1) / 2) / factor; };
    Region region{nearest(wanted.top), nearest(wanted.left), nearest(wanted.top + wanted.height),
                  nearest(wanted.left + wanted.width)};
    region.height -= region.top;
    region.width -= region.left;

    jpeg_start_decompress(&jpeg_);
    // Chroma is interpolated from its neighbours, so a margin makes the pixels those of the whole picture.
    constexpr int64_t kMargin = 4;
    auto first = static_cast<JDIMENSION>(std::max<int64_t>(region.left - kMargin, 0));
    auto count =
        static_cast<JDIMENSION>(std::min<int64_t>(region.left + region.width + kMargin, jpeg_.output_width) - first);
    jpeg_crop_scanline(&jpeg_, &first, &count);
    jpeg_skip_scanlines(&jpeg_, static_cast<JDIMENSION>(region.top));

    const int64_t channels = jpeg_.output_components;
    const at::Tensor lines = at::empty({region.height, count, channels}, at::kByte);
    std::vector<JSAMPROW> rows(region.height);
    for (int64_t row = 0; row < region.height; ++row) rows[row] = lines.data_ptr<uint8_t>() + row * count * channels;
    for (JDIMENSION done = 0; done < rows.size();)
      done += jpeg_read_scanlines(&jpeg_, &rows[done], static_cast<JDIMENSION>(rows.size()) - done);
    const at::Tensor pixels = lines.narrow(1, region.left - first, region.width);
    return has_inks ? inks_as_rgb(pixels, jpeg_.saw_Adobe_marker != 0) : pixels;
  }

 private:
  void read_header() {
    jpeg_abort_decompress(&jpeg_);
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(bytes_.data()), bytes_.size());
    jpeg_read_header(&jpeg_, TRUE);
  }

  std::string_view bytes_;
  bool wants_colour_;
  bool is_used_ = false;
  Decompression jpeg_;
};

}  // namespace

std::unique_ptr<Decoder> open_jpeg(std::string_view bytes, const ImageOptions& options) {
  return std::make_unique<JpegDecoder>(bytes, options);
}

}  // namespace lockstep::detail
