#include <ATen/core/dispatch/Dispatcher.h>

#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/zeros_like.h>
#include <torch/version.h>

#include <lockstep/core/autocast.h>
#include <lockstep/torch_internals/deferred_dispatch.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/surroundings.h>
#include <lockstep/torch_internals/tensors.h>
#include <lockstep/torch_internals/thread_state.h>
#include <lockstep/torch_internals/vmap.h>

#include "support/operator_calls.h"
#include "support/testing.h"

namespace lockstep::testing {
namespace {

class TorchInternalsDeferred : public ::testing::Test {
 protected:
  at::Tensor values = seeded({4, 3}, 1);
  int loads = 0;
  at::Tensor deferred = detail::loaded_on_use(detail::TensorLayout::of(values), at::kCPU, [this] {
    ++loads;
    return values;
  });
};

TEST_F(TorchInternalsDeferred, TheKeyComesFirstAndLibTorchHasNoKernelsForIt) {
  const c10::DispatchKeySet usual{c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA,
                                  c10::DispatchKey::AutogradCPU, c10::DispatchKey::ADInplaceOrView};
  EXPECT_EQ(usual.add(detail::kDeferredKey).highestPriorityTypeId(), detail::kDeferredKey);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::vector<std::string> with_kernels;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (dispatcher.findOp(name)->hasKernelForDispatchKey(detail::kDeferredKey)) with_kernels.push_back(name.name);
  }
  // Ours are `copy_`, and those that take only a tensor's shape.
  std::erase_if(with_kernels, [](const std::string& name) {
    return name == "aten::copy_" || name == "aten::is_same_size" || name == "aten::_has_compatible_shallow_copy_type" ||
           name.starts_with("aten::new_") || name.ends_with("_like");
  });
  EXPECT_EQ(with_kernels, std::vector<std::string>());
}

TEST_F(TorchInternalsDeferred, ViewsInheritTheKeyAndLoadNothing) {
  const std::vector views{
      deferred.t(),        deferred[1], deferred.view({12}), deferred.detach(), deferred.variable_data(),
      deferred.chunk(2)[1]};
  for (const at::Tensor& view : views)
    EXPECT_EQ(detail::deferred_storage_of(view), detail::deferred_storage_of(deferred));
  EXPECT_TRUE(close(at::zeros_like(deferred), at::zeros_like(values)));
  EXPECT_EQ(loads, 0);
  EXPECT_TRUE(close(views.back().clone(), values.slice(0, 2)));
}

TEST_F(TorchInternalsDeferred, ItHasMemoryOnlyWhileAnOperatorRuns) {
  const at::Tensor joined = at::cat({deferred, values});
  EXPECT_EQ(loads, 1);
  EXPECT_EQ(detail::deferred_storage_of(joined), nullptr);
  EXPECT_TRUE(close(joined, values.repeat({2, 1})));
  EXPECT_THROW(static_cast<void>(deferred.const_data_ptr<float>()), c10::Error);
  if (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14) {
    EXPECT_TRUE(throws([&] { static_cast<void>(deferred.data_ptr()); }, {"has memory only while"}));
  }
  EXPECT_TRUE(throws([&] { deferred[0].zero_(); }, {"read-only"}));
}

TEST_F(TorchInternalsDeferred, AParameterTakesItsPlaceAndBackwardLoadsItAgain) {
  const at::Tensor weight = at::ones({4, 3}).requires_grad_();
  weight.set_data(deferred);
  const at::Tensor input = seeded({2, 3}, 2).requires_grad_();
  const at::Tensor loss = at::linear(input, weight).sum();
  EXPECT_EQ(loads, 1);
  loss.backward();
  EXPECT_GT(loads, 1);
  EXPECT_TRUE(close(input.grad(), at::ones({2, 4}).mm(values), 1e-6));
  EXPECT_TRUE(close(weight.grad(), at::ones({4, 2}).mm(input.detach()), 1e-6));
  EXPECT_EQ(detail::deferred_storage_of(weight.grad()), nullptr);
}

TEST_F(TorchInternalsDeferred, AutocastsCopyIsMadeAgainForBackward) {
  const auto input_gradient = [&](const at::Tensor& weight) {
    const at::Tensor input = seeded({2, 3}, 2).requires_grad_();
    const at::Tensor output = (Autocast(at::kCPU, Precision::BFloat16), at::linear(input, weight));
    loads = 0;
    output.sum().backward();
    return input.grad();
  };
  const at::Tensor expected = input_gradient(values);
  EXPECT_TRUE(close(input_gradient(deferred), expected));
  EXPECT_GT(loads, 0);
}

TEST(TorchInternalsDispatcher, SurroundingsRewindWritesAndDraws) {
  const at::Tensor read = at::ones({2});
  const at::Tensor written = at::ones({2});
  detail::Surroundings surroundings;
  at::Tensor drawn;
  {
    const detail::Surroundings::Watch watch(surroundings);
    drawn = at::rand({2});
    written.add_(read.mul(2).add_(1));
  }
  surroundings.check_can_rewind();
  EXPECT_TRUE(surroundings.is_written(written));
  EXPECT_FALSE(surroundings.is_written(read));
  const int64_t version = detail::version_of(written);
  {
    const detail::Surroundings::Rewind rewind(surroundings);
    EXPECT_TRUE(close(written, at::ones({2})));
    EXPECT_TRUE(close(at::rand({2}), drawn));
    written.zero_();
  }
  EXPECT_TRUE(close(written, at::ones({2}).mul(4)));
  EXPECT_EQ(detail::version_of(written), version);
  drawn.zero_();
  EXPECT_FALSE(surroundings.changed_input());
  read.zero_();
  EXPECT_TRUE(surroundings.changed_input());
}

TEST(TorchInternalsDispatcher, SurroundingsKnowTheArgumentsOfNormsAndRecurrentLayersByName) {
  const auto has = [](const char* name, const char* overload, const char* argument) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).schema().argumentIndexWithName(argument);
  };
  for (const char* norm : {"aten::batch_norm", "aten::instance_norm", "aten::native_batch_norm"})
    EXPECT_TRUE(has(norm, "", "running_mean") && has(norm, "", "running_var")) << norm;
  for (const char* argument : {"has_biases", "dropout", "train"})
    EXPECT_TRUE(has("aten::lstm", "input", argument) && has("aten::gru", "input", argument)) << argument;
}

TEST(TorchInternalsDispatcher, NoObserverSeesWhatIsUnobserved) {
  const at::Tensor tensor = at::ones({2});
  const std::set<std::string> seen = operators_called([&] {
    {
      const detail::Unobserved unobserved;
      tensor.sin_();
    }
    tensor.cos_();
  });
  EXPECT_EQ(seen, std::set<std::string>{"aten::cos_"});
}

TEST(TorchInternalsDispatcher, AutocastCanBeSuspended) {
  const at::Tensor matrix = at::ones({2, 2});
  const Autocast autocast(at::kCPU, Precision::BFloat16);
  {
    const detail::NoAutocast full_precision;
    EXPECT_EQ(matrix.mm(matrix).scalar_type(), at::kFloat);
  }
  EXPECT_EQ(matrix.mm(matrix).scalar_type(), at::kBFloat16);
}

TEST(TorchInternalsDispatcher, VmapAppliesOperatorsToEachSlice) {
  const at::Tensor table = seeded({2, 3}, 1);
  const detail::VmapScope scope;
  const int64_t level = detail::enter_vmap(3, "error");
  const at::Tensor column = detail::hide_dimension(table, 1, level);
  EXPECT_EQ(column.sizes(), at::IntArrayRef{2});
  const at::Tensor sums = detail::show_dimension(column.sum(), level, 3, 0);
  const at::Tensor repeated = detail::show_dimension(table[0], level, 3, 0);
  EXPECT_TRUE(throws([] { at::rand({2}); }, {"randomness"}));
  EXPECT_EQ(detail::leave_vmap(), level);
  EXPECT_TRUE(close(sums, table.sum(0), 1e-6));
  EXPECT_TRUE(close(repeated, table[0].repeat({3, 1})));
  {
    const detail::VmapScope left_open;
    detail::enter_vmap(3, "error");
  }
  EXPECT_NO_THROW(at::rand({2}));
}

}  // namespace
}  // namespace lockstep::testing
