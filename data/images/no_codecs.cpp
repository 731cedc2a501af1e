#include <lockstep/data/images/codecs.h>

namespace lockstep::detail {
namespace {

/// Not an Error, which would count as the fault of a file, and could be skipped.
[[noreturn]] void fail_without_codecs() {
  throw std::runtime_error("this Lockstep cannot read or write images. Build it with LOCKSTEP_WITH_IMAGES on");
}

}  // namespace

std::unique_ptr<Decoder> open_jpeg(std::string_view /*bytes*/, const ImageOptions& /*options*/) {
  fail_without_codecs();
}

std::unique_ptr<Decoder> open_png(std::string_view /*bytes*/, const ImageOptions& /*options*/) {
  fail_without_codecs();
}

std::unique_ptr<Decoder> open_webp(std::string_view /*bytes*/, const ImageOptions& /*options*/) {
  fail_without_codecs();
}

std::string encode_png(const at::Tensor& /*pixels*/) {
  fail_without_codecs();
}

}  // namespace lockstep::detail
