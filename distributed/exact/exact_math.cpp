#include <lockstep/distributed/exact/exact_math.h>

#include <ATen/Dispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/from_blob.h>

namespace lockstep::detail {
namespace {

// Shards are cut only at multiples of the buckets' alignment. So a *run* of that many bytes is never divided, and its
// squares can be summed with rounding.

template <class Element>
void add_runs_of_squares(ExactSum& sum, std::span<const Element> elements, size_t run) {
  for (size_t first = 0; first < elements.size(); first += run) {
    double squares = 0;
    for (const Element element : elements.subspan(first, std::min(run, elements.size() - first)))
      squares += static_cast<double>(element) * static_cast<double>(element);
    sum.add(squares);
  }
}

/// By halves, since the order of a GPU's own reductions depends on the shape.
at::Tensor runs_of_squares_on_device(const at::Tensor& shard, int64_t run) {
  at::Tensor squares =
      at::constant_pad_nd(shard.to(at::kDouble).square(), {0, (run - shard.numel() % run) % run}).view({-1, run});
  for (int64_t half = run / 2; half > 0; half /= 2)
    squares = squares.narrow(1, 0, half).add(squares.narrow(1, half, half));
  return squares.view(-1);
}

class ExactMath final : public ShardMath {
 public:
  ExactMath(std::unique_ptr<ShardMath> usual, const GradientStore& gradients)
      : ShardMath(gradients), usual_(std::move(usual)) {}

  [[nodiscard]] DeviceScalar sum_of_squares() const override {
    ExactSum sum;
    std::vector<at::Tensor> on_device;
    for (const at::Tensor& shard : own_gradients()) {
      const int64_t run = memory().layout.alignment / shard.element_size();
      if (!shard.is_cpu()) {
        on_device.push_back(runs_of_squares_on_device(shard, run));
        continue;
      }
      AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, shard.scalar_type(), "sum_of_squares", [&] {
        add_runs_of_squares(sum, std::span(shard.const_data_ptr<scalar_t>(), shard.numel()), run);
      });
    }
    if (!on_device.empty()) {
      const at::Tensor runs = at::cat(on_device).cpu();
      for (const double squares : std::span(runs.const_data_ptr<double>(), runs.numel())) sum.add(squares);
    }
    return sums_over_ranks(world().labelled("the gradient's norm"), {sum}).front();
  }

  void update(std::span<const FusedShard> shards, StepScale& scale) const override { usual_->update(shards, scale); }

 private:
  std::unique_ptr<ShardMath> usual_;
};

}  // namespace

std::vector<double> sums_over_ranks(const World& world, const std::vector<ExactSum>& own) {
  std::vector<ExactSum::Words> words(own.size());
  std::ranges::transform(own, words.begin(), &ExactSum::words);
  world.all_reduce(at::from_blob(words.data(), {std::ssize(words), std::ssize(words.front())}, at::kLong));
  std::vector<double> values(own.size());
  std::ranges::transform(words, values.begin(), [](const ExactSum::Words& sum) { return ExactSum(sum).value(); });
  return values;
}

std::unique_ptr<ShardMath> make_exact_math(std::unique_ptr<ShardMath> usual, const GradientStore& gradients) {
  return std::make_unique<ExactMath>(std::move(usual), gradients);
}

}  // namespace lockstep::detail
