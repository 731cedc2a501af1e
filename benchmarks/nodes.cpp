// Trains on many nodes, checks the weights against one process's, and counts what each rank writes to its sockets.

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <iostream>
#include <ranges>

#include <nlohmann/json.hpp>
#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include <lockstep/lockstep.h>

namespace {

constexpr int64_t kWidth = 128;
constexpr int64_t kLayers = 24;
constexpr int64_t kWarmUp = 2;

std::atomic<int64_t> messages = 0;
std::atomic<int64_t> bytes = 0;

ssize_t counted(ssize_t written) {
  if (written > 0) ++messages, bytes += written;
  return written;
}

struct Tower : torch::nn::Module {
  Tower() {
    for (int64_t layer = 0; layer < kLayers; ++layer)
      register_parameter(std::to_string(layer),
                         at::arange(kWidth * kWidth).add(layer).sin().view({kWidth, kWidth}) / 100);
  }

  [[nodiscard]] at::Tensor loss(at::Tensor rows) const {
    for (const at::Tensor& weight : parameters()) rows = rows + rows.matmul(weight).tanh();
    return rows.square().mean();
  }
};

/// A number of rows that no rank count here divides.
at::Tensor batch_of(int64_t step) {
  return at::arange(101 * kWidth).mul(step + 1).cos().view({101, kWidth});
}

double distance_from_one_process(const Tower& trained, int64_t steps) {
  const Tower reference;
  torch::optim::SGD optimizer(reference.parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));
  for (int64_t step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    reference.loss(batch_of(step)).backward();
    optimizer.step();
  }
  const auto distance = [&](const Tower& from) {
    return at::stack(from.parameters()).sub(at::stack(reference.parameters())).abs().max().item<double>();
  };
  return distance(trained) / distance(Tower());
}

}  // namespace

// Gloo and Open MPI write each message with one of these, and the watchdog with neither.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t writev(int descriptor, const iovec* parts, int count) {
  return counted(syscall(SYS_writev, descriptor, parts, count));
}

extern "C" ssize_t sendmsg(int descriptor, const void* message, int flags) {
  return counted(syscall(SYS_sendmsg, descriptor, message, flags));
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) {
  int64_t steps = 10;
  lockstep::Flags flags("Prints a line of JSON for a model in one bucket, and one for the same in two.");
  flags.add("--steps", steps, "Those that are counted", 1);
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    if (world.node_count() != world.size()) throw lockstep::Error("give each rank its own LOCKSTEP_NODE");
    constexpr int64_t kModelBytes = 4 * kLayers * kWidth * kWidth;
    for (const int64_t buckets : {1, 2}) {
      lockstep::DataParallel model(world, Tower(), {.bucket_bytes = kModelBytes / buckets});
      lockstep::SGD optimizer(model, {.lr = 0.01, .momentum = 0.9});
      std::vector<std::pair<int64_t, int64_t>> readings;
      lockstep::Engine<int64_t> engine(world, [&](int64_t step) {
        readings.emplace_back(messages, bytes);
        const at::Tensor rows = batch_of(step).tensor_split(world.size())[world.rank()];
        model.backward(model->loss(rows), rows.size(0));
        optimizer.step();
        optimizer.zero_grad();
      });
      engine.run(std::views::iota(int64_t{0}, kWarmUp + steps + 1));
      const auto per_step = [&](int64_t total, int64_t unit) {
        return world.all_gather(static_cast<double>(total) / static_cast<double>(steps * unit));
      };
      const nlohmann::json report{
          {"messages", per_step(readings.back().first - readings[kWarmUp].first, 1)},
          {"model_sizes", per_step(readings.back().second - readings[kWarmUp].second, kModelBytes)},
          {"errors", world.all_gather(distance_from_one_process(model.module(), std::ssize(readings)))}};
      if (world.rank() == 0) std::cout << report << '\n';
    }
  });
}
