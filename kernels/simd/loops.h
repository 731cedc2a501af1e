#pragma once

#include <lockstep/kernels/simd/attention.h>
#include <lockstep/kernels/simd/product.h>
#include <lockstep/kernels/simd/row.h>
#include <lockstep/kernels/simd/windows.h>
#include <lockstep/kernels/simd/winograd.h>

namespace lockstep::detail::simd {

/// The inner loops of the kernels, for one width of vector. They know nothing of tensors, and run on one thread.
struct Loops {
  int64_t lanes;

  /// The order in which an element is summed depends on the depth alone, so any division into parts gives the same
  /// bits.
  void (*multiply)(const Product& product);

  /// The same bits as with the right matrix widened first.
  void (*multiply_bfloat16)(const ProductWith<BFloat16>& product);
  void (*multiply_float16)(const ProductWith<Float16>& product);

  /// GELU with the tanh approximation.
  void (*gelu)(const float* inputs, float* outputs, int64_t count);
  void (*gelu_backward)(const float* inputs, const float* output_gradients, float* input_gradients, int64_t count);

  /// The largest value that is not NaN, or minus infinity.
  float (*largest)(const float* values, int64_t count);

  /// Returns the sum of exp(value - shift), where no value is above `shift`. Unless `results` is null, it receives
  /// those terms times `factor`. It may be `values`.
  float (*exponentials)(const float* values, float shift, float factor, float* results, int64_t count);

  /// The first fills `output` and `log_sum`, and the second the other gradients from that of the output.
  void (*attend)(const Head& head);
  void (*attend_backward)(const Head& head, const HeadGradients& gradients);

  /// Copies what `count` windows from `first` on cover into consecutive patches, with zeroes for padding. It may write
  /// a vector past the last.
  void (*copy_patches)(const Windows& windows, const float* images, int64_t first, int64_t count, float* patches);

  /// The reverse: adds each element of the patches to the place that it would be copied from.
  void (*add_patches)(const Windows& windows, float* images, int64_t first, int64_t count, const float* patches);

  /// For each window of one image and each channel, the first largest element or the last NaN, and its pixel's number.
  void (*find_maxima)(const Windows& windows, const float* image, float* maxima, int64_t* pixels);

  /// Adds each of `count` consecutive rows to `sums`.
  void (*add_rows)(const float* rows, int64_t count, int64_t length, float* sums);

  /// Winograd's transform of inputs and filters, and of the outputs' gradients.
  void (*to_planes)(const Tiling& tiling, const float* images, const Planes& planes);

  /// Its transpose, for outputs and for the other gradients. Tiles of inputs overlap, so they are added to `images`.
  /// The others are written there, plus any `bias` for each channel.
  void (*from_planes)(const Tiling& tiling, float* images, const Planes& planes, const float* bias);

  /// Over consecutive rows, adds each channel's `factors` to the first row of `sums`, and its
  /// `factors * (values - centre)` to the second.
  void (*add_centred_products)(const float* factors, const float* values, const float* centres, int64_t rows,
                               int64_t channels, double* sums);

  /// `batch_norm_input_gradient` of consecutive rows. The rows of `terms` are the mean, slope, offset and scale.
  void (*batch_norm_backward)(const float* gradients, const float* inputs, const float* terms, int64_t rows,
                              int64_t channels, float* results);

  /// Those of fusions.h, with the same inputs.
  RowLoops rms_norm, rotation, silu_gate, gelu_gate;
};

/// Each is null if this processor cannot run it.
const Loops* avx2_loops();
const Loops* avx512_loops();

/// Those in use. They are set before any kernel that needs them is registered.
inline const Loops* loops = nullptr;

}  // namespace lockstep::detail::simd
