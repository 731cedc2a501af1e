#include <lockstep/distributed/sync_batch_norm.h>

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <lockstep/lockstep.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

constexpr int64_t kChannels = 3;

/// Unequal shares of 9 rows. Of three ranks or more, rank 1 has none.
at::Tensor share_of(const at::Tensor& whole) {
  const auto start_of = [](int rank) -> int64_t {
    if (rank == world().size()) return 9;
    return rank == 0 ? 0 : std::max(rank, 2);
  };
  return whole.slice(0, start_of(world().rank()), start_of(world().rank() + 1));
}

at::Tensor summed(const at::Tensor& own) {
  at::Tensor total = own.clone();
  world().all_reduce(total);
  return total;
}

template <class Synchronised, class Plain>
void expect_match(const std::vector<int64_t>& shape, const nn::BatchNormOptions& options, double offset = 0,
                  at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  Plain plain(options);
  plain->to(at::kDouble);
  Synchronised synchronised(world(), options);
  for (const auto& parameters : {plain->parameters(), synchronised->parameters()}) {
    for (size_t i = 0; i < parameters.size(); ++i) parameters[i].detach().copy_(seeded({shape[1]}, i));
  }
  synchronised->to(world().device());

  const double tolerance = offset == 0 ? 2e-5 : 2e-3;
  for (uint64_t step = 0; step < 3; ++step) {
    plain->train(step < 2);
    synchronised->train(step < 2);
    const at::Tensor values = seeded(shape, step).mul(3).add(offset);
    const at::Tensor upstream = seeded(shape, step + 10);
    const at::Tensor whole = values.to(at::kDouble).requires_grad_();
    const at::Tensor expected = plain(whole);
    expected.backward(upstream.to(at::kDouble));

    const at::Tensor own = on_device(share_of(values)).clone(format).requires_grad_();
    const at::Tensor output = synchronised(own);
    output.backward(on_device(share_of(upstream)));
    EXPECT_TRUE(close(output, share_of(expected).to(at::kFloat), tolerance));
    EXPECT_TRUE(close(own.grad(), share_of(whole.grad()).to(at::kFloat), tolerance));
  }
  for (const auto& entry : plain->named_parameters()) {
    EXPECT_TRUE(close(summed(synchronised->named_parameters()[entry.key()].grad()), entry->grad().to(at::kFloat),
                      10 * tolerance));
  }
  for (const auto& [name, expected] : lockstep::named_buffers(plain)) {
    const at::Tensor actual = synchronised->named_buffers()[name];
    EXPECT_TRUE(close(actual, expected.to(actual.scalar_type()), tolerance)) << name;
  }
}

TEST(RanksSyncBatchNorm, MatchesBatchNormOnTheWholeBatch) {
  const nn::BatchNormOptions usual(kChannels);
  expect_match<SyncBatchNorm1d, nn::BatchNorm1d>({9, kChannels}, usual);
  expect_match<SyncBatchNorm1d, nn::BatchNorm1d>({9, kChannels, 4}, nn::BatchNormOptions(usual).affine(false));
  expect_match<SyncBatchNorm2d, nn::BatchNorm2d>({9, kChannels, 4, 2},
                                                 nn::BatchNormOptions(usual).momentum(std::nullopt));
  expect_match<SyncBatchNorm2d, nn::BatchNorm2d>({9, kChannels, 4, 2},
                                                 nn::BatchNormOptions(usual).track_running_stats(false));
  expect_match<SyncBatchNorm3d, nn::BatchNorm3d>({9, kChannels, 2, 3, 2},
                                                 nn::BatchNormOptions(usual).eps(0.1).momentum(0.3));
}

TEST(RanksSyncBatchNorm, TakesChannelsLastInput) {
  const nn::BatchNormOptions usual(kChannels);
  expect_match<SyncBatchNorm2d, nn::BatchNorm2d>({9, kChannels, 4, 2}, usual, 0, at::MemoryFormat::ChannelsLast);
  expect_match<SyncBatchNorm3d, nn::BatchNorm3d>({9, kChannels, 2, 3, 2}, usual, 0, at::MemoryFormat::ChannelsLast3d);
  expect_match<SyncBatchNorm2d, nn::BatchNorm2d>({9, 37, 11, 7}, 37, 0, at::MemoryFormat::ChannelsLast);
}

TEST(RanksSyncBatchNorm, KeepsItsPrecisionFarFromZero) {
  const nn::BatchNormOptions latest = nn::BatchNormOptions(kChannels).momentum(1);
  expect_match<SyncBatchNorm1d, nn::BatchNorm1d>({9, kChannels, 4}, latest, 3000);
  expect_match<SyncBatchNorm2d, nn::BatchNorm2d>({9, kChannels, 8, 8}, latest, 3000, at::MemoryFormat::ChannelsLast);
}

TEST(RanksSyncBatchNorm, TakesSixteenBitInputAndRefusesWhatDoesNotFit) {
  SyncBatchNorm1d norm(world(), kChannels);
  norm->to(world().device());
  const at::Tensor values = seeded({9, kChannels}, 1, at::kBFloat16);
  const at::Tensor own = on_device(share_of(values)).clone().requires_grad_();
  const at::Tensor output = norm(own);
  const at::Tensor upstream = seeded({9, kChannels}, 2, at::kBFloat16);
  output.backward(on_device(share_of(upstream)));
  const at::Tensor whole = values.clone().requires_grad_();
  const at::Tensor expected = nn::BatchNorm1d(kChannels)(whole);
  expected.backward(upstream);
  EXPECT_TRUE(close(output, share_of(expected), 0.02));
  EXPECT_TRUE(close(own.grad(), share_of(whole.grad()), 0.02));
  EXPECT_TRUE(throws([&] { norm(on_device(seeded({2, 4}, 1))); }, {"SyncBatchNorm1d", "C = 3", "float32[2, 4]"}));
  EXPECT_TRUE(throws([&] { norm(on_device(own_rows(seeded({1, kChannels}, 1)))); }, {"more than one value"}));
}

TEST(RanksSyncBatchNorm, TakesAGradientWithoutMemory) {
  SyncBatchNorm1d norm(world(), kChannels);
  norm->to(world().device());
  const at::Tensor own = on_device(share_of(seeded({9, kChannels}, 1))).clone().requires_grad_();
  norm(own).sgn().sum().backward();
  EXPECT_TRUE(close(own.grad(), own.new_zeros(own.sizes())));
}

TEST(RanksSyncBatchNorm, TrainsAsOneProcessDoesEvenOnRanksWithoutRowsOrWeight) {
  const auto make = [](auto norm) {
    nn::Sequential net{nn::Linear(4, kChannels), norm, nn::Tanh(), nn::Linear(kChannels, 2)};
    uint64_t seed = 0;
    for (const at::Tensor& parameter : net->parameters()) parameter.detach().copy_(seeded(parameter.sizes(), ++seed));
    return net;
  };
  // The last batch has 2 rows, and each batch's first row does not count.
  const at::Tensor inputs = seeded({8, 4}, 1);
  const at::Tensor labels = seeded({8}, 2).gt(0).to(at::kLong);
  labels.slice(0, 0, 8, 3).fill_(kIgnoredTarget);

  nn::Sequential reference = make(nn::BatchNorm1d(kChannels));
  torch::optim::SGD plain(reference->parameters(), 0.1);
  for (int64_t first = 0; first < 8; first += 3) {
    plain.zero_grad();
    at::cross_entropy_loss(reference->forward(inputs.slice(0, first, first + 3)), labels.slice(0, first, first + 3))
        .backward();
    plain.step();
  }

  const DataParallel model(world(), make(SyncBatchNorm1d(world(), kChannels)), {.bucket_bytes = 16});
  EXPECT_TRUE(model.holds_collectives());
  SGD optimizer(model, {.lr = 0.1});
  supervised_trainer(model, optimizer, cross_entropy)
      .run(DataLoader(world(), TensorDataset(inputs, labels), {.global_batch_size = 3}));
  expect_same_weights(model, reference, 2e-5);
}

}  // namespace
}  // namespace lockstep::testing
