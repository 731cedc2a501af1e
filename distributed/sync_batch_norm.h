#pragma once

// Not part of <lockstep/lockstep.h>, since it needs LibTorch's slow headers.

#include <optional>
#include <utility>

#include <torch/nn/modules/batchnorm.h>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/distributed/parallel/batch_norm.h>

namespace lockstep {

/// Batch normalisation over the rows of all ranks, so that it does not depend on how a batch is divided. It has the
/// options, parameters and buffers of `torch::nn::BatchNorm1d`, `2d` or `3d`, and loads their weights.
///
/// When it uses a batch's statistics, its forward and backward are collectives. A rank may have no rows.
template <size_t Dimensions>
class SyncBatchNormImpl
    : public torch::nn::NormImplBase<Dimensions, SyncBatchNormImpl<Dimensions>, torch::nn::BatchNormOptions>,
      public detail::CollectiveModule {
 public:
  SyncBatchNormImpl(World world, const torch::nn::BatchNormOptions& chosen)
      : SyncBatchNormImpl::NormImplBase(chosen), world_(std::move(world)) {}

  at::Tensor forward(const at::Tensor& input) {
    _check_input_dim(input);
    const torch::nn::BatchNormOptions& chosen = this->options;
    const detail::BatchNormState state{this->weight, this->bias, this->running_mean, this->running_var,
                                       this->num_batches_tracked};
    return detail::sync_batch_norm(world_, input, state, this->is_training(), chosen.momentum(), chosen.eps());
  }

  void pretty_print(std::ostream& stream) const override {
    stream << "lockstep::SyncBatchNorm" << Dimensions << "d(" << this->options.num_features() << ')';
  }

 protected:
  void _check_input_dim(const at::Tensor& input) override {
    detail::check_batch_norm_input(input, Dimensions, this->options.num_features());
  }

 private:
  World world_;
};

/// Made from the world and the number of channels, or `torch::nn::BatchNormOptions`.
template <size_t Dimensions>
class SyncBatchNorm : public torch::nn::ModuleHolder<SyncBatchNormImpl<Dimensions>> {
 public:
  using torch::nn::ModuleHolder<SyncBatchNormImpl<Dimensions>>::ModuleHolder;
};

using SyncBatchNorm1d = SyncBatchNorm<1>;
using SyncBatchNorm2d = SyncBatchNorm<2>;
using SyncBatchNorm3d = SyncBatchNorm<3>;

}  // namespace lockstep
