// Tensors that have one destination each, on whatever the rank computes on.

#include <ATen/ops/zeros.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

at::Tensor letter(int from, int to, int64_t rows) {
  return on_device(seeded({3, rows}, from * 100 + to, at::kHalf)).t();
}

TEST(RanksMessages, AllToAllTakesUnequalLengths) {
  for (const int64_t length : {0, 1, 40000}) {
    const auto between = [&](int from, int to) { return letter(from, to, length * ((from + 2 * to) % 3)); };
    std::vector<at::Tensor> inputs(world().size());
    for (int to = 0; to < world().size(); ++to) inputs[to] = between(world().rank(), to);
    for (const std::vector<at::Tensor>& outputs :
         {world().all_to_all(inputs), world().all_to_all_async(inputs).get()}) {
      ASSERT_EQ(outputs.size(), inputs.size());
      for (int from = 0; from < world().size(); ++from) {
        EXPECT_TRUE(close(outputs[from], between(from, world().rank())));
        EXPECT_EQ(outputs[from].device(), world().device());
      }
    }
  }
  const std::vector numbers(world().size(), on_device(seeded({}, world().rank())));
  EXPECT_TRUE(close(world().all_to_all(numbers).back(), seeded({}, last_rank())));
}

TEST(RanksMessages, TwoRanksTalkWhileTheOthersGoOn) {
  for (const int64_t rows : {0, 1, 100000}) {
    if (world().rank() == 0 && last_rank() > 0) world().send(letter(0, last_rank(), rows), last_rank());
    if (world().rank() == last_rank() && last_rank() > 0) {
      const at::Tensor received = letter(9, 9, rows);
      world().receive(received, 0);
      EXPECT_TRUE(close(received, letter(0, last_rank(), rows)));
    }
  }
  EXPECT_EQ(world().all_reduce(1), world().size());
}

TEST(RanksMessages, ARingPassesATensorOnInPlace) {
  std::vector<int> reversed;
  for (int rank = last_rank(); rank >= 0; --rank) reversed.push_back(rank);
  const World ring = world().subgroup(reversed).value_or(world());
  const int previous = (ring.rank() + last_rank()) % ring.size();
  const at::Tensor tensor = letter(ring.rank(), 0, 100000).contiguous();
  ring.send_receive(tensor, (ring.rank() + 1) % ring.size(), tensor, previous);
  EXPECT_TRUE(close(tensor, letter(previous, 0, 100000)));
}

TEST(RanksMessages, ArgumentsAreCheckedWithoutHarmingTheJob) {
  const int own = world().rank();
  EXPECT_TRUE(throws([&] { world().send(at::zeros({2}), own); }, {"cannot send to itself"}));
  EXPECT_TRUE(throws([] { world().receive(at::zeros({2}), -1); }, {"there is no rank -1"}));
  EXPECT_TRUE(throws([&] { world().send_receive(at::zeros({2}), own, at::zeros({3}), own); }, {"float32[2]"}));
  EXPECT_TRUE(throws([] { std::ignore = world().all_to_all({}); }, {"inputs, but got 0"}));
  if (world().size() > 1) {
    std::vector inputs(world().size(), at::zeros({2, 2}));
    inputs.back() = at::zeros({2, 3});
    EXPECT_TRUE(throws([&] { std::ignore = world().all_to_all(inputs); }, {"first dimension", "float32[2, 3]"}));
  }
  EXPECT_EQ(world().all_reduce(1), world().size());
}

}  // namespace
}  // namespace lockstep::testing
