#include <webp/decode.h>
#include <webp/demux.h>

#include <algorithm>

#include <ATen/ops/empty.h>

#include <lockstep/data/images/codecs.h>

namespace lockstep::detail {
namespace {

class WebpDecoder final : public Decoder {
 public:
  WebpDecoder(std::string_view bytes, const ImageOptions& options)
      : data_{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()} {
    const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> parts(WebPDemux(&data_), WebPDemuxDelete);
    if (!parts || WebPGetFeatures(data_.bytes, data_.size, &features_) != VP8_STATUS_OK)
      fail("it is damaged or cut short");
    set_size(features_.height, features_.width, options);
    if (WebPChunkIterator found; WebPDemuxGetChunk(parts.get(), "EXIF", 1, &found) != 0) {
      exif.assign(found.chunk.bytes, found.chunk.bytes + found.chunk.size);
      WebPDemuxReleaseChunkIterator(&found);
    }
  }

  at::Tensor decode(const Region& region, int64_t /*reduction*/) override {
    if (features_.has_animation != 0) return region_of(first_frame(), region);

    // A crop starts at even coordinates, and a margin gives its edges the chroma of the whole picture.
    constexpr int64_t kMargin = 4;
    const int64_t top = std::max<int64_t>(region.top - kMargin, 0) / 2 * 2;
    const int64_t left = std::max<int64_t>(region.left - kMargin, 0) / 2 * 2;
    const at::Tensor pixels =
        at::empty({std::min(region.top + region.height + kMargin, height) - top,
                   std::min(region.left + region.width + kMargin, width) - left, features_.has_alpha != 0 ? 4 : 3},
                  at::kByte);
    WebPDecoderConfig config;
    if (WebPInitDecoderConfig(&config) == 0) fail("libwebp is of another version than Lockstep was built with");
    config.options.use_cropping = 1;
    config.options.crop_top = static_cast<int>(top);
    config.options.crop_left = static_cast<int>(left);
    config.options.crop_height = static_cast<int>(pixels.size(0));
    config.options.crop_width = static_cast<int>(pixels.size(1));
    config.output.colorspace = features_.has_alpha != 0 ? MODE_RGBA : MODE_RGB;
    config.output.is_external_memory = 1;
    config.output.u.RGBA = {pixels.data_ptr<uint8_t>(), static_cast<int>(pixels.stride(0)), pixels.nbytes()};
    if (WebPDecode(data_.bytes, data_.size, &config) != VP8_STATUS_OK) fail("it is damaged");
    return region_of(pixels, {region.top - top, region.left - left, region.height, region.width});
  }

 private:
  [[nodiscard]] at::Tensor first_frame() const {
    const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> animation(
        WebPAnimDecoderNew(&data_, nullptr), WebPAnimDecoderDelete);
    uint8_t* canvas = nullptr;
    if (int time = 0; !animation || WebPAnimDecoderGetNext(animation.get(), &canvas, &time) == 0) fail("it is damaged");
    at::Tensor pixels = at::empty({height, width, 4}, at::kByte);
    std::copy_n(canvas, pixels.numel(), pixels.data_ptr<uint8_t>());
    return pixels;
  }

  WebPData data_;
  WebPBitstreamFeatures features_{};
};

}  // namespace

std::unique_ptr<Decoder> open_webp(std::string_view bytes, const ImageOptions& options) {
  return std::make_unique<WebpDecoder>(bytes, options);
}

}  // namespace lockstep::detail
