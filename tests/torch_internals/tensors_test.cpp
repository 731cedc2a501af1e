#include <lockstep/torch_internals/tensors.h>

#include <ATen/ops/_make_dual.h>
#include <ATen/ops/ones.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/optim/sgd.h>

#include <lockstep/torch_internals/host_copy.h>
#include <lockstep/torch_internals/operator_arguments.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

TEST(TorchInternalsTensors, AnIdBelongsToTheTensorAndNotToItsMemory) {
  const at::Tensor tensor = at::ones({4});
  detail::TensorId id = detail::id_of(tensor);
  EXPECT_EQ(detail::id_of(at::Tensor(tensor)), id);
  EXPECT_NE(detail::id_of(tensor.view({4})), id);
  EXPECT_NE(detail::id_of(tensor.detach()), id);
  tensor.set_data(at::ones({2}));
  EXPECT_EQ(detail::id_of(tensor), id);
}

TEST(TorchInternalsTensors, LibTorchsOptimizersKeepTheirStateUnderTheId) {
  const at::Tensor parameter = at::ones({2}).requires_grad_();
  torch::optim::SGD optimizer({parameter}, torch::optim::SGDOptions(0.1).momentum(0.9));
  parameter.sum().backward();
  optimizer.step();
  EXPECT_EQ(optimizer.state().size(), 1U);
  EXPECT_EQ(optimizer.state().count(detail::id_of(parameter)), 1U);
}

TEST(TorchInternalsTensors, TheVersionCountsWritesThroughViewsAndNoReads) {
  const at::Tensor tensor = at::ones({4});
  const int64_t first = detail::version_of(tensor);
  tensor.clone().zero_();
  tensor.variable_data().zero_();
  EXPECT_EQ(detail::version_of(tensor), first);
  tensor[1].add_(1);
  const int64_t second = detail::version_of(tensor);
  EXPECT_NE(second, first);
  tensor.tensor_data().add_(1);
  EXPECT_NE(detail::version_of(tensor), second);
}

TEST(TorchInternalsTensors, AutogradRefusesAGraphWhoseTensorWasMarkedAsWritten) {
  const at::Tensor parameter = at::ones({2}).requires_grad_();
  const at::Tensor loss = parameter.mul(parameter).sum();
  detail::mark_written(parameter);
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"modified by an inplace operation"}));
}

TEST(TorchInternalsTensors, ViewsHaveOneStorageAndCopiesDoNot) {
  const at::Tensor tensor = at::ones({4});
  EXPECT_TRUE(detail::have_one_storage(tensor.slice(0, 0, 2), tensor.slice(0, 2)));
  EXPECT_FALSE(detail::have_one_storage(tensor, tensor.clone()));
  EXPECT_FALSE(detail::have_one_storage(tensor, tensor.to_sparse()));
}

TEST(TorchInternalsTensors, ADualTensorHasATangent) {
  const uint64_t level = torch::autograd::forward_ad::enter_dual_level();
  const auto leave = c10::make_scope_exit([&] { torch::autograd::forward_ad::exit_dual_level(level); });
  const at::Tensor primal = at::ones({2});
  EXPECT_TRUE(detail::has_tangent(at::_make_dual(primal, at::ones({2}), static_cast<int64_t>(level))));
  EXPECT_FALSE(detail::has_tangent(primal));
}

TEST(TorchInternalsTensors, AStoragesBytesReachTheLastElementAndCannotOverflow) {
  EXPECT_EQ(detail::storage_bytes_for({2, 3}, {10, 2}, 5, at::kFloat), (5U + 10 + 4 + 1) * 4);
  EXPECT_TRUE(throws([] { detail::storage_bytes_for({1 << 30}, {int64_t{1} << 40U}, 0, at::kFloat); }, {"overflow"}));
}

TEST(TorchInternalsTensors, AWrappedNumberWidensNoResult) {
  const at::Tensor half = at::ones({}, at::kHalf);
  EXPECT_TRUE(close(half.mul(detail::wrapped_number(2.5)), half.mul(2.5)));
}

TEST(TorchInternalsTensors, ABoxedListPassesForOneOfItsElementType) {
  detail::BoxedList list(c10::OptionalType::ofTensor());
  list.push_back(at::ones({2}));
  list.push_back(c10::IValue());
  EXPECT_EQ(c10::IValue(list).to<c10::List<std::optional<at::Tensor>>>().size(), 2U);
  int tensors = 0;
  detail::for_each_tensor_in(list, [&](const at::Tensor&) { ++tensors; });
  EXPECT_EQ(tensors, 1);

  detail::BoxedDict dict(c10::StringType::get(), c10::IntType::get());
  dict.insert("rows", 3);
  EXPECT_EQ((c10::IValue(dict).to<c10::Dict<std::string, int64_t>>().at("rows")), 3);
}

TEST(TorchInternalsTensors, AHostCopyFollowsViewsAndEndsWithAWrite) {
  const at::Tensor source = seeded({4, 3}, 1);
  const at::Tensor uploaded = detail::keeping_host_copy(source.to(at::kMeta), source);
  EXPECT_TRUE(close(detail::host_copy_of(uploaded.slice(0, 1).t()), source.slice(0, 1).t()));
  EXPECT_FALSE(detail::host_copy_of(uploaded.variable_data()).defined());
  uploaded[0].zero_();
  EXPECT_FALSE(detail::host_copy_of(uploaded).defined());
}

}  // namespace
}  // namespace lockstep::testing
