#include <lockstep/kernels/convolution_ways.h>

#include <ATen/ops/empty.h>

namespace lockstep::detail {
namespace {

/// Calls `work(first, count, patches)` for runs of output pixels.
template <class Work>
void for_each_run_of_patches(const ConvolutionShare& share, const Work& work) {
  constexpr int64_t kCachedElements = 48 << 10;
  const int64_t patch = share.windows.patch_elements();
  const int64_t run = std::max<int64_t>(192, kCachedElements / (patch + share.filters) / 6 * 6);
  const int64_t total = share.images * share.windows.per_image();
  const at::Tensor patches = at::empty({run * patch + simd::loops->lanes}, at::kFloat);
  for (int64_t first = 0; first < total; first += run) {
    work(first, std::min(run, total - first), patches.mutable_data_ptr<float>());
  }
}

/// Planes with memory of their own.
struct OwnPlanes : simd::Planes {
  at::Tensor memory;

  /// A cache line between the planes keeps them from competing for the same places in the cache.
  OwnPlanes(int64_t planes, int64_t tiles, int64_t channels)
      : simd::Planes{nullptr, tiles * channels + 16, 0, tiles}, memory(at::empty({planes, stride}, at::kFloat)) {
    data = memory.mutable_data_ptr<float>();
  }
};

struct TiledConvolution {
  const ConvolutionShare& share;
  int64_t step;
  const simd::Axis& down = share.windows.vertical;
  const simd::Axis& across = share.windows.horizontal;
  int64_t channels = share.windows.channels;
  int64_t filters = share.filters;

  int64_t planes = (step + 2) * (step + 2);

  simd::Tiling of_outputs{
      simd::Tile::OfOutputs,           step, down.places(), across.places(), filters, (down.places() - 1) / step + 1,
      (across.places() - 1) / step + 1};
  simd::Tiling of_inputs{simd::Tile::OfInputs, step,         down.length,   across.length, channels, of_outputs.rows,
                         of_outputs.columns,   down.padding, across.padding};
  simd::Tiling of_filters{simd::Tile::OfFilter, step, 3, 3, channels, 1, 1};

  [[nodiscard]] int64_t tiles() const { return share.images * of_outputs.rows * of_outputs.columns; }

  /// In multiplications for each channel and filter.
  [[nodiscard]] int64_t cost() const {
    constexpr int64_t kTilesForTheWeight = 56;  // Transforming it takes as long as the products of so many.
    return planes * (tiles() + kTilesForTheWeight);
  }

  [[nodiscard]] OwnPlanes transform_weight() const {
    OwnPlanes weight(planes, filters, channels);
    simd::loops->to_planes(of_filters, share.weight, weight);
    return weight;
  }

  /// Calls `work(inputs, outputs)` with room for the planes of each run of tiles.
  template <class Work>
  void for_each_run(const Work& work) const {
    constexpr int64_t kRun = 96;
    const int64_t total = tiles();
    OwnPlanes inputs(planes, kRun, channels);
    OwnPlanes outputs(planes, kRun, filters);
    for (int64_t first = 0; first < total; first += kRun) {
      inputs.first = outputs.first = first;
      inputs.count = outputs.count = std::min(kRun, total - first);
      work(inputs, outputs);
    }
  }
};

int64_t tile_step(const ConvolutionShare& share) {
  // Each thread holds the weight in planes, and in backward its gradient too. Large tiles quadruple their size.
  constexpr int64_t kMostElements = int64_t{16} << 20;
  const TiledConvolution large{share, 4};
  if (large.planes * large.filters * large.channels > kMostElements) return 2;
  return large.cost() < TiledConvolution{share, 2}.cost() ? 4 : 2;
}

}  // namespace

void convolve_by_patches(const ConvolutionShare& share, const float* bias, float* outputs) {
  const int64_t patch = share.windows.patch_elements();
  for_each_run_of_patches(share, [&](int64_t first, int64_t count, float* patches) {
    simd::loops->copy_patches(share.windows, share.inputs, first, count, patches);
    simd::loops->multiply({count,
                           share.filters,
                           patch,
                           {patches, patch},
                           {share.weight, 1, patch},
                           outputs + first * share.filters,
                           share.filters,
                           bias});
  });
}

void convolve_back_by_patches(const ConvolutionShare& share, const float* slopes,
                              const ConvolutionGradients& gradients) {
  const int64_t patch = share.windows.patch_elements();
  for_each_run_of_patches(share, [&](int64_t first, int64_t count, float* patches) {
    const simd::Matrix rows{slopes + first * share.filters, share.filters};
    if (gradients.inputs != nullptr) {
      simd::loops->multiply({count, patch, share.filters, rows, {share.weight, patch}, patches, patch});
      simd::loops->add_patches(share.windows, gradients.inputs, first, count, patches);
    }
    if (gradients.weight != nullptr) {
      simd::loops->copy_patches(share.windows, share.inputs, first, count, patches);
      simd::loops->multiply(
          simd::Product{share.filters, patch, count, rows.transposed(), {patches, patch}, gradients.weight, patch}
              .accumulating());
    }
  });
}

double speed_of_tiles(const ConvolutionShare& share) {
  const auto fits = [](const simd::Axis& axis) { return axis.window == 3 && axis.stride == 1; };
  const auto fills_vectors = [](int64_t count) { return count >= 16 && count % simd::loops->lanes == 0; };
  if (!fits(share.windows.vertical) || !fits(share.windows.horizontal) || !fills_vectors(share.windows.channels) ||
      !fills_vectors(share.filters)) {
    return 0;
  }
  return static_cast<double>(9 * share.images * share.windows.per_image()) /
         static_cast<double>(TiledConvolution{share, tile_step(share)}.cost());
}

void convolve_by_tiles(const ConvolutionShare& share, const float* bias, float* outputs) {
  const TiledConvolution tiled{share, tile_step(share)};
  const OwnPlanes weight = tiled.transform_weight();
  tiled.for_each_run([&](const simd::Planes& in, const simd::Planes& out) {
    simd::loops->to_planes(tiled.of_inputs, share.inputs, in);
    for (int64_t plane = 0; plane < tiled.planes; ++plane) {
      simd::loops->multiply({in.count,
                             tiled.filters,
                             tiled.channels,
                             {in[plane], tiled.channels},
                             {weight[plane], 1, tiled.channels},
                             out[plane],
                             tiled.filters});
    }
    simd::loops->from_planes(tiled.of_outputs, outputs, out, bias);
  });
}

void convolve_back_by_tiles(const ConvolutionShare& share, const float* slopes, const ConvolutionGradients& gradients) {
  const TiledConvolution tiled{share, tile_step(share)};
  const int64_t channels = tiled.channels;
  const OwnPlanes weight = tiled.transform_weight();
  const OwnPlanes for_weight(tiled.planes, tiled.filters, channels);
  tiled.for_each_run([&](const simd::Planes& in, const simd::Planes& out) {
    simd::loops->to_planes(tiled.of_outputs, slopes, out);
    if (gradients.weight != nullptr) simd::loops->to_planes(tiled.of_inputs, share.inputs, in);
    for (int64_t plane = 0; plane < tiled.planes; ++plane) {
      const simd::Matrix rows{out[plane], tiled.filters};
      if (gradients.weight != nullptr) {
        simd::loops->multiply(simd::Product{
            tiled.filters, channels, in.count, rows.transposed(), {in[plane], channels}, for_weight[plane], channels}
                                  .accumulating(in.first > 0));
      }
      if (gradients.inputs != nullptr) {
        simd::loops->multiply(
            {in.count, channels, tiled.filters, rows, {weight[plane], channels}, in[plane], channels});
      }
    }
    if (gradients.inputs != nullptr) simd::loops->from_planes(tiled.of_inputs, gradients.inputs, in, nullptr);
  });
  if (gradients.weight != nullptr) simd::loops->from_planes(tiled.of_filters, gradients.weight, for_weight, nullptr);
}

}  // namespace lockstep::detail
