#include <lockstep/engine/data/mixing.h>

#include <algorithm>
#include <cmath>
#include <random>

#include <ATen/ops/cat.h>
#include <ATen/ops/one_hot.h>

#include <lockstep/core/tensor_text.h>

namespace lockstep::detail {
namespace {

double draw_beta(double alpha, SampleRandom& random) {
  const double first = std::gamma_distribution(alpha)(random);
  const double second = std::gamma_distribution(alpha)(random);
  return first + second > 0 ? first / (first + second) : 1;
}

/// Each row's partner.
at::Tensor rolled(const at::Tensor& share, const at::Tensor& before) {
  return at::cat({before, share.narrow(0, 0, share.size(0) - 1)});
}

/// Pastes a box of the partners into `images`, and returns the share that they keep.
double paste_box(const at::Tensor& images, const at::Tensor& partners, double kept, SampleRandom& random) {
  at::Tensor box = images;
  at::Tensor source = partners;
  for (const int64_t axis : {2, 3}) {
    const int64_t centre = random.below(images.size(axis));
    const auto half = static_cast<int64_t>(0.5 * std::sqrt(1 - kept) * static_cast<double>(images.size(axis)));
    box = box.slice(axis, std::max<int64_t>(centre - half, 0), centre + half);
    source = source.slice(axis, std::max<int64_t>(centre - half, 0), centre + half);
  }
  box.copy_(source);
  return 1 - static_cast<double>(box.numel()) / static_cast<double>(images.numel());
}

}  // namespace

void check_mix_options(const MixOptions& options) {
  if (options.classes < 2) fail("MixedImages needs the number of classes, not ", options.classes);
  if (!(options.mixup_alpha >= 0 && options.cutmix_alpha >= 0 &&
        std::isnormal(options.mixup_alpha + options.cutmix_alpha)))
    fail("MixedImages needs a mixup_alpha or a cutmix_alpha above 0, and neither below");
  if (!(options.probability >= 0 && options.probability <= 1))
    fail("MixedImages' probability must be from 0 to 1, not ", options.probability);
}

Batch mix(Batch share, const Batch& before, uint64_t seed, const MixOptions& options) {
  if (!share.inputs.defined() || share.inputs.dim() != 4 || !share.targets.defined() || share.targets.dim() != 1 ||
      share.targets.scalar_type() != at::kLong) {
    fail("MixedImages needs images [N, C, H, W] and int64 labels [N], but got ", describe(share.inputs), " and ",
         describe(share.targets));
  }
  const at::Tensor partners = rolled(share.inputs, before.inputs);
  SampleRandom random(seed);
  double kept = 1;
  if (random.uniform() < options.probability) {
    const bool cuts = options.mixup_alpha == 0 || (options.cutmix_alpha > 0 && random.below(2) == 1);
    kept = draw_beta(cuts ? options.cutmix_alpha : options.mixup_alpha, random);
    if (cuts) {
      share.inputs = share.inputs.clone();
      kept = paste_box(share.inputs, partners, kept, random);
    } else {
      // Separate operators round alike wherever in a share an image lies, which a fused one does not.
      const at::Tensor blend = share.inputs.mul(kept).add_(partners.mul(1 - kept));
      share.inputs = share.inputs.is_floating_point() ? blend : blend.round_().to(share.inputs.scalar_type());
    }
  }
  const auto probabilities = [&](const at::Tensor& labels) {
    return at::one_hot(labels, options.classes).to(at::kFloat);
  };
  share.targets =
      probabilities(share.targets).mul_(kept).add_(probabilities(rolled(share.targets, before.targets)).mul_(1 - kept));
  return share;
}

}  // namespace lockstep::detail
