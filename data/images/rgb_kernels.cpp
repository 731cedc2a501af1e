#include <lockstep/data/images/rgb_kernels.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include <ATen/ops/empty.h>

// Only Highway's headers are used, and its assertions would need its library.
#define HWY_IS_DEBUG_BUILD 0
#define HWY_COMPILE_ONLY_STATIC
#define HWY_BASELINE_TARGETS (HWY_AVX2 | HWY_SCALAR)
#include <hwy/highway.h>

namespace lockstep::detail {
namespace {

constexpr int64_t kColours = 3;
constexpr int kWeightBits = 14;
constexpr int kWholeWeight = 1U << static_cast<unsigned>(kWeightBits);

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
        const int64_t due = std::lrint(sum / total * kWholeWeight);
        weights[place * std::ssize(tent) + tap] = static_cast<int16_t>(due - std::exchange(given, due));
      }
    }
  }
};

using RowPair = std::array<const uint8_t*, 2>;

HWY_BEFORE_NAMESPACE();

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::Full128<uint8_t> kHalfBytes;
constexpr hn::Full256<uint8_t> kBytes;
constexpr hn::Full256<int16_t> kShorts;
constexpr hn::Full256<int32_t> kSums;
using ByteVector = hn::Vec256<uint8_t>;
using SumVector = hn::Vec256<int32_t>;

/// Where each byte of a vector's half comes from. kNone gives 0.
struct alignas(kLoadBytes) ByteOrder : std::array<uint8_t, kLoadBytes> {};
constexpr uint8_t kNone = 0x80;

HWY_INLINE ByteVector reordered(ByteVector bytes, const ByteOrder& order) {
  return hn::TableLookupBytesOr0(bytes, hn::LoadDup128(kBytes, order.data()));
}

/// Each sum gains two neighbouring 16-bit values, times the two `weights`.
HWY_INLINE SumVector add_weighted(SumVector sums, ByteVector values, const int16_t* weights) {
  int32_t both = 0;
  std::memcpy(&both, weights, sizeof(both));
  SumVector rest = hn::Zero(kSums);
  sums = hn::ReorderWidenMulAccumulate(kSums, hn::BitCast(kShorts, values), hn::BitCast(kShorts, hn::Set(kSums, both)),
                                       sums, rest);
  return hn::RearrangeToOddPlusEven(sums, rest);
}

/// The whole parts of the sums, which fit in bytes: the first of each vector, then the second of each, and so on.
HWY_INLINE ByteVector whole_parts(SumVector a, SumVector b, SumVector c, SumVector d) {
  const auto pairs = [](SumVector even, SumVector odd) HWY_ATTR {
    return hn::OddEven(hn::BitCast(kShorts, hn::ShiftLeft<16 - kWeightBits>(odd)),
                       hn::BitCast(kShorts, hn::ShiftRight<kWeightBits>(even)));
  };
  return hn::BitCast(kBytes, pairs(a, c) | hn::ShiftLeft<8>(pairs(b, d)));
}

/// One new pixel of each row, in each half of the vector.
HWY_INLINE SumVector filter_pixel(const RowPair& rows, int64_t start, const int16_t* weights, int64_t quads) {
  // Each colour of two neighbours side by side, in 16 bits. The fourth sum is not used.
  static constexpr ByteOrder kFirstTwo{{0, kNone, 3, kNone, 1, kNone, 4, kNone, 2, kNone, 5, kNone}};
  static constexpr ByteOrder kLastTwo{{6, kNone, 9, kNone, 7, kNone, 10, kNone, 8, kNone, 11, kNone}};
  SumVector sums = hn::Set(kSums, kWholeWeight / 2);
  start *= kColours;
  for (int64_t quad = 0; quad < quads; ++quad, start += kQuad * kColours, weights += kQuad) {
    const ByteVector old =
        hn::Combine(kBytes, hn::LoadU(kHalfBytes, rows[1] + start), hn::LoadU(kHalfBytes, rows[0] + start));
    sums = add_weighted(sums, reordered(old, kFirstTwo), weights);
    sums = add_weighted(sums, reordered(old, kLastTwo), weights + 2);
  }
  return sums;
}

/// It reads and writes a little past the end of each row. `Quads` is the filter's, or 0 for any.
template <int64_t Quads>
void filter_rows(const Filter& filter, RowPair rows, uint8_t* upper, uint8_t* lower) {
  static constexpr ByteOrder kByPixel{{0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11}};
  const int64_t quads = Quads > 0 ? Quads : filter.quads;
  const int64_t taps = quads * kQuad;
  const int16_t* weights = filter.weights.data();
  const int64_t* const end = filter.starts.data() + filter.starts.size();
  for (const int64_t* starts = filter.starts.data(); starts != end; starts += kQuad, weights += kQuad * taps) {
    const ByteVector by_colour =
        whole_parts(filter_pixel(rows, starts[0], weights, quads), filter_pixel(rows, starts[1], weights + taps, quads),
                    filter_pixel(rows, starts[2], weights + 2 * taps, quads),
                    filter_pixel(rows, starts[3], weights + 3 * taps, quads));
    const ByteVector pixels = reordered(by_colour, kByPixel);
    hn::StoreU(hn::LowerHalf(pixels), kHalfBytes, upper);
    hn::StoreU(hn::UpperHalf(kHalfBytes, pixels), kHalfBytes, lower);
    upper += kQuad * kColours;
    lower += kQuad * kColours;
  }
}

/// The weighted sum of `pairs` pairs of rows, 32 bytes at a time. It too reads and writes a little past their ends.
void blend_rows(const uint8_t* first, int64_t stride, const int16_t* weights, int64_t pairs, uint8_t* out,
                int64_t bytes) {
  static constexpr ByteOrder kTransposed{{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}};
  const ByteVector zero = hn::Zero(kBytes);
  const SumVector half = hn::Set(kSums, kWholeWeight / 2);
  for (int64_t place = 0; place < bytes; place += kVectorBytes) {
    SumVector sum0 = half, sum1 = half, sum2 = half, sum3 = half;  // NOLINT(readability-isolate-declaration)
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const ByteVector upper = hn::LoadU(kBytes, first + 2 * pair * stride + place);
      const ByteVector lower = hn::LoadU(kBytes, first + (2 * pair + 1) * stride + place);
      const ByteVector low = hn::InterleaveLower(kBytes, upper, lower);
      const ByteVector high = hn::InterleaveUpper(kBytes, upper, lower);
      sum0 = add_weighted(sum0, hn::InterleaveLower(kBytes, low, zero), weights + 2 * pair);
      sum1 = add_weighted(sum1, hn::InterleaveUpper(kBytes, low, zero), weights + 2 * pair);
      sum2 = add_weighted(sum2, hn::InterleaveLower(kBytes, high, zero), weights + 2 * pair);
      sum3 = add_weighted(sum3, hn::InterleaveUpper(kBytes, high, zero), weights + 2 * pair);
    }
    hn::StoreU(reordered(whole_parts(sum0, sum1, sum2, sum3), kTransposed), kBytes, out + place);
  }
}

HWY_AFTER_NAMESPACE();

bool suits_kernels(const at::Tensor& pixels) {
  return pixels.scalar_type() == at::kByte && pixels.is_cpu() && pixels.size(2) == kColours && pixels.stride(2) == 1 &&
         pixels.stride(1) == kColours && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi2");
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

}  // namespace lockstep::detail
