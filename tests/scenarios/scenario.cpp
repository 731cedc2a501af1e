// A rank that behaves, or misbehaves, as a test of whole jobs asks it to.

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <map>
#include <random>
#include <ranges>
#include <thread>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <torch/nn/module.h>

#include <lockstep/lockstep.h>

namespace {

using lockstep::Event;
using lockstep::Seconds;
using lockstep::World;
using lockstep::detail::concat;
using lockstep::detail::fail;

int64_t culprit = 1;
bool freezes_after_run = false;

/// Runs iterations of all-reduces until the job fails, with `misbehave` in the culprit's fifth.
void loop_with(const World& world, const std::function<void()>& misbehave) {
  lockstep::Engine<int> engine(world, [&](int batch) {
    if (batch == 5 && world.rank() == culprit) misbehave();
    world.labelled("the loop").all_reduce(at::ones({100000}));
    if (batch == 1 && world.rank() == 0) std::cout << "looping\n";
  });
  engine.run(std::views::iota(0));
}

/// The culprit comes last to a long transfer, and gets `signal` a moment into it.
void signal_within_collective(const World& world, int signal) {
  const at::Tensor values = at::ones({30'000'000});
  world.all_reduce(values);
  if (world.rank() == 0) std::cout << "looping\n";
  if (world.rank() == culprit) {
    std::this_thread::sleep_for(Seconds(0.5));
    std::thread([signal] {
      std::this_thread::sleep_for(Seconds(0.015));
      kill(getpid(), signal);
    }).detach();
  }
  while (true) world.all_reduce(values);
}

void sleep_forever() {
  while (true) pause();
}

struct Unreadable {
  bool is_broken;

  [[nodiscard]] static int64_t size() { return 1000; }
  [[nodiscard]] int64_t get(int64_t index) const {
    return is_broken && index == 17 ? throw std::runtime_error("bad JPEG") : index;
  }
};

struct Numbers {
  [[nodiscard]] static int64_t size() { return 8000; }
  [[nodiscard]] static int64_t get(int64_t index) { return index; }
};

/// One seeded collective of any kind and size, whose result is checked.
void stress_once(const World& world, std::mt19937& random, int64_t round) {
  const auto length = static_cast<int64_t>(random() % 500 == 0 ? 70000 + random() % 70000 : 1 + random() % 600);
  const auto root = static_cast<int>(random() % world.size());
  const int64_t sum = round * world.size() + world.size() * (world.size() - 1) / 2;
  const at::Tensor values = at::full({length}, round + world.rank(), at::kInt);
  const auto expect = [&](const at::Tensor& result, int64_t value) {
    if (!result.eq(value).all().item<bool>()) fail("round ", round, " gave a wrong result");
  };
  const auto kind = random() % 6;
  if (kind == 0) world.all_reduce(values), expect(values, sum);
  if (kind == 1) world.all_reduce_async(values).get(), expect(values, sum);
  if (kind == 2) world.broadcast(values, root), expect(values, round + root);
  if (kind == 3) expect(world.reduce_scatter(values), sum);
  if (kind == 4) expect(world.all_gather(values)[root], round + root);
  if (kind == 5)
    world.reduce(values, lockstep::ReduceOp::Sum, root),
        expect(values, world.rank() == root ? sum : round + world.rank());
}

void stress(const World& world) {
  std::mt19937 random(1);
  int64_t rounds = 0;
  int64_t total = 0;
  lockstep::Engine<std::vector<int64_t>> engine(world, [&](const std::vector<int64_t>& batch) {
    for (const int64_t index : batch) total += index;
    for (int i = 0; i < 10; ++i) stress_once(world, random, rounds++);
  });
  engine.run(lockstep::DataLoader(world, Numbers(), {.global_batch_size = 16, .shuffle = true, .workers = 3}),
             {.max_epochs = 20});
  lockstep::log::info(rounds, " collectives, samples adding up to ", world.all_reduce(total));
}

/// The last two ranks work on by themselves, for twice the timeout.
void work_in_subgroup(const World& world) {
  const std::optional<World> pair = world.subgroup({world.size() - 2, world.size() - 1});
  if (!pair) return;
  for (Seconds spent(0); spent < 2 * world.timeout(); spent += Seconds(0.1)) {
    std::this_thread::sleep_for(Seconds(0.1));
    pair->barrier();
  }
  lockstep::log::info("the pair has finished");
}

/// The moments of AdamW need more than the address space has left.
void run_out_of_memory(const World& world) {
  const auto module = std::make_shared<torch::nn::Module>();
  const at::Tensor weight = module->register_parameter("weight", at::ones({40'000'000}));
  lockstep::DataParallel model(world, module);
  lockstep::AdamW optimizer(model);
  model.backward(weight.sum(), 1);
  const auto pages = std::stoull(lockstep::detail::first_line_of("/proc/self/statm"));
  const rlimit limit{pages * getpagesize() + (rlim_t{64} << 20U), RLIM_INFINITY};
  if (world.rank() == culprit) setrlimit(RLIMIT_AS, &limit);
  optimizer.step();
}

/// Prints a wide matrix and a tall one after three steps, a line each.
void step_with_muon(const World& world) {
  const auto module = std::make_shared<torch::nn::Module>();
  const at::Tensor wide = module->register_parameter("wide", at::zeros({12, 20}));
  const at::Tensor tall = module->register_parameter("tall", at::zeros({20, 12}));
  lockstep::DataParallel model(world, module);
  lockstep::Muon optimizer(model, model.parameters(), {.lr = 0.1, .bfloat16 = true});
  for (int step = 1; step <= 3; ++step) {
    const at::Tensor slope = at::arange(240).square().mul(step).remainder(241).div(120).sub(1);
    model.backward(slope.dot(wide.flatten() + tall.flatten()), 1);
    optimizer.step();
  }
  for (const at::Tensor& weights : model.parameters()) {
    lockstep::log::info(lockstep::detail::join(std::span(weights.const_data_ptr<float>(), 240), " "));
  }
}

const std::map<std::string, std::function<void(const World&)>> kScenarios{
    {"muon", step_with_muon},
    {"subgroup", work_in_subgroup},
    {"out-of-memory", run_out_of_memory},
    {"freeze-after-run", [](const World& world) { freezes_after_run = world.rank() == culprit; }},
    {"others-return",
     [](const World& world) {
       if (world.rank() == culprit) sleep_forever();
     }},
    {"cuda-settings",
     [](const World& /*world*/) {
       const at::Context& context = at::globalContext();
       std::cout << concat(context.allowTF32CuBLAS(), context.allowTF32CuDNN(), context.benchmarkCuDNN(), '\n');
     }},
    {"loop", [](const World& world) { loop_with(world, [] {}); }},
    {"throw", [](const World& world) { loop_with(world, [] { throw std::runtime_error("out of cheese"); }); }},
    {"exit", [](const World& world) { loop_with(world, [] { std::exit(7); }); }},
    {"crash", [](const World& world) { loop_with(world, [] { kill(getpid(), SIGKILL); }); }},
    {"freeze", [](const World& world) { loop_with(world, [] { kill(getpid(), SIGSTOP); }); }},
    {"freeze-within", [](const World& world) { signal_within_collective(world, SIGSTOP); }},
    {"crash-within", [](const World& world) { signal_within_collective(world, SIGKILL); }},
    {"send-other-size",
     [](const World& world) { world.rank() == 1 ? world.send(at::ones({7}), 0) : world.receive(at::ones({3}), 1); }},
    {"send-unreceived", [](const World& world) { world.rank() == 1 ? world.send(at::ones({7}), 0) : world.barrier(); }},
    {"stuck", [](const World& world) { loop_with(world, sleep_forever); }},
    {"other-collective", [](const World& world) { loop_with(world, [&] { world.broadcast(at::ones({100000})); }); }},
    {"other-size",
     [](const World& world) { loop_with(world, [&] { world.labelled("the loop").all_reduce(at::ones({7})); }); }},
    {"other-type",
     [](const World& world) {
       loop_with(world, [&] { world.labelled("the loop").all_reduce(at::ones({100000}, at::kInt)); });
     }},
    {"other-group",
     [](const World& world) {
       const World twin = world.split(0).labelled("the twin");
       loop_with(world, [&] { twin.barrier(); });
     }},
    {"leave-early",
     [](const World& world) {
       if (world.rank() != culprit) world.all_reduce(at::ones({3}));
     }},
    {"throw-while-others-compute",
     [](const World& world) {
       if (world.rank() == culprit) throw std::runtime_error("out of cheese");
       sleep_forever();
     }},
    {"slow-handler",
     [](const World& world) {
       lockstep::Engine<int> engine(world, [](int /*batch*/) {});
       engine.on(Event::IterationCompleted, lockstep::on_rank_zero,
                 [&] { std::this_thread::sleep_for(world.timeout() * 0.6); });
       engine.run(std::views::iota(0, 2));
     }},
    {"metric-on-rank-zero",
     [](const World& world) {
       lockstep::Engine<int> engine(world, [](int /*batch*/) {});
       engine.on(Event::EpochCompleted, {lockstep::on_rank_zero, "report"},
                 [&] { std::ignore = lockstep::Accuracy().compute(world); });
       engine.run(std::views::iota(0, 2));
     }},
    {"bad-sample",
     [](const World& world) {
       lockstep::Engine<std::vector<int64_t>> engine(world, [](const std::vector<int64_t>& /*batch*/) {});
       engine.run(lockstep::DataLoader(world, Unreadable{world.rank() == 1}, {.global_batch_size = 2, .workers = 4}));
     }},
    {"log",
     [](const World& world) {
       lockstep::log::info("news {} of ", 100, '%');
       if (world.rank() == 3) lockstep::log::error("trouble ", std::string(100000, 'x'));
     }},
    {"progress",
     [](const World& world) {
       lockstep::Engine<int, double> engine(world, [](int batch) { return batch / 2.0; });
       engine.attach(lockstep::ProgressBar());
       engine.run(std::views::iota(0, 10000));
     }},
    {"threads",
     [](const World& world) { std::cout << concat("threads ", at::get_num_threads(), " on ", world, '\n'); }},
    {"stress", stress},
};

/// As a program that makes its own Worlds does, one after the other, and handles their failures.
int without_run() {
  try {
    for (int job = 0; job < 2; ++job) {
      const World world;
      std::cout << concat("job ", job, " has ", world.all_reduce(1), '\n') << std::flush;
    }
    const World world;
    loop_with(world, [] { throw std::runtime_error("out of cheese"); });
  } catch (const lockstep::JobError& error) {
    std::cout << concat("caught: ", error.what(), '\n');
  } catch (const std::runtime_error& error) {
    std::cout << concat("threw: ", error.what(), '\n');
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 2 && argv[1] == std::string_view("without-run")) return without_run();
  if (argc > 1 && argv[1] == std::string_view("without-flags"))
    return lockstep::run(argc, argv, [](const World& world) { lockstep::log::info(world); });
  std::string name;
  lockstep::Flags flags;
  flags.add("--case", name, "What to do");
  flags.add("--culprit", culprit, "The rank that misbehaves");
  const int status = lockstep::run(argc, argv, flags, [&](const World& world) { kScenarios.at(name)(world); });
  if (freezes_after_run) kill(getpid(), SIGSTOP);
  return status;
}
