#include <lockstep/data/images/rgb_kernels.h>

#ifdef __x86_64__

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include <ATen/ops/empty.h>

namespace lockstep::detail {
namespace {

constexpr int64_t kColours = 3;
constexpr int kWeightBits = 14;

/// One load gives this many pixels, and one store takes as many.
constexpr int64_t kQuad = 4;
constexpr int64_t kLoadBytes = 16;
constexpr int64_t kVectorBytes = 32;

/// Each new pixel as a weighted sum of consecutive old ones.
struct Filter {
  int64_t quads;                 ///< Of old pixels, for each new one.
  std::vector<int64_t> starts;   ///< They are padded to whole quads of new pixels.
  std::vector<int16_t> weights;  ///< By new pixel.

  Filter(int64_t old_length, int64_t length) : starts((length + kQuad - 1) / kQuad * kQuad) {
    const double scale = static_cast<double>(old_length) / static_cast<double>(length);
    const double reach = std::max(scale, 1.0);
    quads = (static_cast<int64_t>(std::ceil(2 * reach)) + kQuad - 1) / kQuad;
    weights.resize(starts.size() * quads * kQuad);
    std::vector<double> tent(quads * kQuad);
    for (int64_t place = 0; place < length; ++place) {
      const double centre = (static_cast<double>(place) + 0.5) * scale - 0.5;
      const int64_t first = std::max<int64_t>(static_cast<int64_t>(std::floor(centre - reach)) + 1, 0);
      double total = 0;
      for (int64_t tap = 0; tap < std::ssize(tent); ++tap) {
        const double distance = std::abs(static_cast<double>(first + tap) - centre);
        total += tent[tap] = first + tap < old_length ? std::max(reach - distance, 0.0) : 0;
      }
      starts[place] = first;
      // Rounding the running sum makes the weights add up exactly, however many they are.
      double sum = 0;
      int64_t given = 0;
      for (int64_t tap = 0; tap < std::ssize(tent); ++tap) {
        sum += tent[tap];
        const int64_t due = std::lrint(sum / total * (1U << static_cast<unsigned>(kWeightBits)));
        weights[place * std::ssize(tent) + tap] = static_cast<int16_t>(due - std::exchange(given, due));
      }
    }
  }
};

using RowPair = std::array<const uint8_t*, 2>;

// NOLINTBEGIN(portability-simd-intrinsics)

/// One new pixel of each row, in each half of the vector.
[[gnu::target("avx2"), gnu::always_inline]] inline __m256i filter_pixel(const RowPair& rows, int64_t start,
                                                                        const int16_t* weights, int64_t quads) {
  // Each colour of two neighbours side by side, in 16 bits.
  const __m256i first_two =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
  const __m256i last_two =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
  __m256i sums = _mm256_set1_epi32(1U << static_cast<unsigned>(kWeightBits - 1));
  start *= kColours;
  for (int64_t quad = 0; quad < quads; ++quad, start += kQuad * kColours, weights += kQuad) {
    const __m256i old = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(rows[1] + start),
                                            reinterpret_cast<const __m128i*>(rows[0] + start));
    const __m256i early = _mm256_broadcastd_epi32(_mm_loadu_si32(weights));
    const __m256i late = _mm256_broadcastd_epi32(_mm_loadu_si32(weights + 2));
    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_shuffle_epi8(old, first_two), early));
    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_shuffle_epi8(old, last_two), late));
  }
  return _mm256_srai_epi32(sums, kWeightBits);
}

/// It reads and writes a little past the end of each row. `Quads` is the filter's, or 0 for any.
template <int64_t Quads>
[[gnu::target("avx2")]] void filter_rows(const Filter& filter, RowPair rows, uint8_t* upper, uint8_t* lower) {
  const __m256i packed =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
  const int64_t quads = Quads > 0 ? Quads : filter.quads;
  const int64_t taps = quads * kQuad;
  const int16_t* weights = filter.weights.data();
  const int64_t* const end = filter.starts.data() + filter.starts.size();
  for (const int64_t* starts = filter.starts.data(); starts != end; starts += kQuad, weights += kQuad * taps) {
    const __m256i left = _mm256_packs_epi32(filter_pixel(rows, starts[0], weights, quads),
                                            filter_pixel(rows, starts[1], weights + taps, quads));
    const __m256i right = _mm256_packs_epi32(filter_pixel(rows, starts[2], weights + 2 * taps, quads),
                                             filter_pixel(rows, starts[3], weights + 3 * taps, quads));
    _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(lower), reinterpret_cast<__m128i*>(upper),
                         _mm256_shuffle_epi8(_mm256_packus_epi16(left, right), packed));
    upper += kQuad * kColours;
    lower += kQuad * kColours;
  }
}

/// The weighted sum of `pairs` pairs of rows, 32 bytes at a time. It too reads and writes a little past their ends.
[[gnu::target("avx2")]] void blend_rows(const uint8_t* first, int64_t stride, const int16_t* weights, int64_t pairs,
                                        uint8_t* out, int64_t bytes) {
  const __m256i zero = _mm256_setzero_si256();
  const __m256i half = _mm256_set1_epi32(1U << static_cast<unsigned>(kWeightBits - 1));
  for (int64_t place = 0; place < bytes; place += kVectorBytes) {
    __m256i sum0 = half, sum1 = half, sum2 = half, sum3 = half;  // NOLINT(readability-isolate-declaration)
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const uint8_t* const start = first + 2 * pair * stride + place;
      const __m256i upper = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(start));
      const __m256i lower = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(start + stride));
      const __m256i both = _mm256_broadcastd_epi32(_mm_loadu_si32(weights + 2 * pair));
      const __m256i low = _mm256_unpacklo_epi8(upper, lower);
      const __m256i high = _mm256_unpackhi_epi8(upper, lower);
      sum0 = _mm256_add_epi32(sum0, _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), both));
      sum1 = _mm256_add_epi32(sum1, _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), both));
      sum2 = _mm256_add_epi32(sum2, _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), both));
      sum3 = _mm256_add_epi32(sum3, _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), both));
    }
    const __m256i low = _mm256_packs_epi32(_mm256_srai_epi32(sum0, kWeightBits), _mm256_srai_epi32(sum1, kWeightBits));
    const __m256i high = _mm256_packs_epi32(_mm256_srai_epi32(sum2, kWeightBits), _mm256_srai_epi32(sum3, kWeightBits));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + place), _mm256_packus_epi16(low, high));
  }
}

[[gnu::target("avx2")]] void mirror_row(const uint8_t* in, uint8_t* out, int64_t bytes) {
  const __m128i five_reversed = _mm_setr_epi8(13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, -1);
  int64_t place = 0;
  for (; place + kLoadBytes <= bytes; place += kLoadBytes - 1) {
    const __m128i old = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + bytes - place - kLoadBytes));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + place), _mm_shuffle_epi8(old, five_reversed));
  }
  for (; place < bytes; place += kColours) std::memcpy(out + place, in + bytes - kColours - place, kColours);
}

// NOLINTEND(portability-simd-intrinsics)

bool suits_kernels(const at::Tensor& pixels) {
  return pixels.scalar_type() == at::kByte && pixels.is_cpu() && pixels.size(2) == kColours && pixels.stride(2) == 1 &&
         pixels.stride(1) == kColours && __builtin_cpu_supports("avx2");
}

/// Writes each row of `pixels`, filtered, at a `stride` that leaves room past its end. An odd last one is repeated.
void filter_all_rows(const at::Tensor& pixels, const Filter& filter, uint8_t* out, int64_t stride) {
  const int64_t bytes = pixels.size(1) * kColours;
  const int64_t bytes_read = bytes + filter.quads * kLoadBytes;
  const int64_t old_stride = pixels.stride(0);
  const auto* const old = pixels.const_data_ptr<uint8_t>();
  const auto available = static_cast<int64_t>(pixels.storage().nbytes()) - pixels.storage_offset();
  std::array<std::vector<uint8_t>, 2> padded_rows;
  const auto row_at = [&](int64_t row, std::vector<uint8_t>& padded) -> const uint8_t* {
    if (row * old_stride + bytes_read <= available) return old + row * old_stride;
    padded.resize(bytes_read);
    std::copy_n(old + row * old_stride, bytes, padded.begin());
    return padded.data();
  };
  for (int64_t row = 0, height = pixels.size(0); row < height; row += 2) {
    const RowPair rows{row_at(row, padded_rows[0]), row_at(std::min(row + 1, height - 1), padded_rows[1])};
    (filter.quads == 1 ? filter_rows<1> : filter_rows<0>)(filter, rows, out + row * stride, out + (row + 1) * stride);
  }
}

}  // namespace

at::Tensor try_resizing(const at::Tensor& pixels, int64_t height, int64_t width) {
  constexpr int64_t kMostReduction = 64;  // Beyond it, the weights would keep too few bits.
  if (!suits_kernels(pixels) || pixels.size(0) > kMostReduction * height || pixels.size(1) > kMostReduction * width)
    return {};
  const int64_t bytes = width * kColours;
  const int64_t stride = (bytes + kLoadBytes + kVectorBytes - 1) / kVectorBytes * kVectorBytes;
  const at::Tensor between = at::empty({pixels.size(0) + 1, stride}, at::kByte);
  auto* const rows = between.data_ptr<uint8_t>();
  filter_all_rows(pixels, Filter(pixels.size(1), width), rows, stride);

  const Filter down(pixels.size(0), height);
  const at::Tensor flat = at::empty({height * bytes + kVectorBytes}, at::kByte);
  auto* const out = flat.data_ptr<uint8_t>();
  for (int64_t row = 0; row < height; ++row) {
    const int16_t* const weights = &down.weights[row * down.quads * kQuad];
    int64_t taps = down.quads * kQuad;
    while (weights[taps - 1] == 0) --taps;
    blend_rows(rows + down.starts[row] * stride, stride, weights, (taps + 1) / 2, out + row * bytes, bytes);
  }
  return flat.as_strided({height, width, kColours}, {bytes, kColours, 1});
}

at::Tensor try_mirroring(const at::Tensor& pixels) {
  if (!suits_kernels(pixels)) return {};
  at::Tensor result = at::empty(pixels.sizes(), at::kByte);
  const int64_t bytes = pixels.size(1) * kColours;
  const auto* const in = pixels.const_data_ptr<uint8_t>();
  auto* const out = result.data_ptr<uint8_t>();
  for (int64_t row = 0; row < pixels.size(0); ++row) mirror_row(in + row * pixels.stride(0), out + row * bytes, bytes);
  return result;
}

}  // namespace lockstep::detail

#else

at::Tensor lockstep::detail::try_resizing(const at::Tensor& /*pixels*/, int64_t /*height*/, int64_t /*width*/) {
  return {};
}

at::Tensor lockstep::detail::try_mirroring(const at::Tensor& /*pixels*/) {
  return {};
}

#endif
