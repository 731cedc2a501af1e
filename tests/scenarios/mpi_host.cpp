// An MPI program that hosts Lockstep, and watches its calls through MPI's profiling interface.
// Usage: mpi_host CASE THREAD_LEVEL

#include <atomic>
#include <csignal>
#include <iostream>
#include <map>
#include <thread>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include <lockstep/distributed/mpi.h>
#include <lockstep/lockstep.h>

namespace {

using lockstep::World;
using lockstep::detail::concat;

constexpr int64_t kWidth = 4096;
constexpr int kLayers = 24;
constexpr int kSteps = 10;

struct Counts {
  std::atomic<int64_t> reduced_floats, gathered_bytes, sent_bytes, sends, on_other_threads;
} counts;

const std::thread::id kMainThread = std::this_thread::get_id();

void count(std::atomic<int64_t>& counter, int64_t amount) {
  counter += amount;
  if (std::this_thread::get_id() != kMainThread) ++counts.on_other_threads;
}

int64_t total_of(const int* lengths, MPI_Comm communicator) {
  int size = 0;
  PMPI_Comm_size(communicator, &size);
  return std::accumulate(lengths, lengths + size, int64_t{0});
}

void say(const auto&... parts) {
  std::cout << concat(parts..., '\n') << std::flush;
}

int rank_in(MPI_Comm communicator) {
  int rank = 0;
  MPI_Comm_rank(communicator, &rank);
  return rank;
}

/// Each rank's gradient is its number from 1 at every element, so the weights can be known exactly.
void train_and_count(const World& world, bool is_sharded, bool overlaps) {
  const auto module = std::make_shared<torch::nn::Module>();
  for (int layer = 0; layer < kLayers; ++layer) module->register_parameter(concat('w', layer), at::zeros({kWidth}));
  lockstep::DataParallel model(world, module,
                               {.bucket_bytes = kLayers / 3 * kWidth * 4, .overlap_parameters = overlaps});
  torch::optim::SGD plain(model.parameters(), 1);
  std::unique_ptr<lockstep::Optimizer> optimizer = std::make_unique<lockstep::TorchOptimizer>(model, plain);
  if (is_sharded) optimizer = std::make_unique<lockstep::SGD>(model, lockstep::SGDOptions{.lr = 1});
  lockstep::Engine<int> engine(world, [&](int /*batch*/) {
    model.backward(at::stack(model.parameters()).sum() * (world.rank() + 1), 1);
    optimizer->step();
    optimizer->zero_grad();
  });
  engine.on(lockstep::Event::IterationStarted.once(2), [&] {
    model.await_parameters();
    counts.reduced_floats = counts.gathered_bytes = counts.sent_bytes = counts.sends = 0;
  });
  engine.on(lockstep::Event::IterationStarted.once(2 + kSteps), [&] {
    model.await_parameters();
    say("{\"rank\": ", world.rank(), ", \"reduced_floats\": ", counts.reduced_floats / kSteps,
        ", \"gathered_bytes\": ", counts.gathered_bytes / kSteps, ", \"sent_bytes\": ", counts.sent_bytes / kSteps,
        ", \"sends\": ", static_cast<double>(counts.sends) / kSteps,
        ", \"on_other_threads\": ", counts.on_other_threads.load(), '}');
  });
  engine.run(std::views::iota(0, 2 + kSteps));
  const double expected = -(2 + kSteps) * (world.size() + 1) / 2.0;
  if (!at::stack(model.parameters()).allclose(at::full({}, expected))) lockstep::detail::fail("the weights are wrong");
}

/// The last rank never calls Lockstep, and the others form a world in reverse order, three times over.
void host_worlds() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const int rank = rank_in(MPI_COMM_WORLD);
  at::set_num_threads(5);
  at::manual_seed(77);
  static_cast<void>(std::signal(SIGPIPE, SIG_DFL));
  for (const auto backend : {lockstep::Backend::Auto, lockstep::Backend::Gloo, lockstep::Backend::Auto}) {
    MPI_Comm part = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank == size - 1 ? MPI_UNDEFINED : 0, -rank, &part);
    if (part == MPI_COMM_NULL) continue;
    // A message of the program's own is under way, and must not be taken for one of Lockstep's.
    int own = -1;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Irecv(&own, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, part, &request);
    const World world = lockstep::world_from(part, {.backend = backend, .shared_memory = false});
    const at::Tensor values = at::full({1000}, rank);
    world.all_reduce_async(values).get();
    MPI_Send(&rank, 1, MPI_INT, rank_in(part), 0, part);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Comm_free(&part);
    say(own, " is rank ", world.rank(), " of ", world, ", sum ", values[999].item<int>(), ", first ",
        world.broadcast(rank));
  }
  say("kept ", at::get_num_threads(), ' ', at::detail::getDefaultCPUGenerator().current_seed(), ' ',
      std::signal(SIGPIPE, SIG_DFL) == SIG_DFL);
}

void report(const std::function<void()>& action) {
  try {
    action();
  } catch (const lockstep::Error& error) {
    say("caught: ", error.what());
  }
}

/// A job fails, and yet the program goes on, with MPI and with another world.
void survive_a_failure() {
  report([] {
    const World world = lockstep::world_from(MPI_COMM_WORLD, {.shared_memory = false});
    if (world.rank() == 1) throw lockstep::Error("out of cheese");
    world.all_reduce(at::ones({1000}));
  });
  MPI_Barrier(MPI_COMM_WORLD);
  say("then ", lockstep::world_from(MPI_COMM_WORLD, {.shared_memory = false}).all_reduce(1));
}

/// Ranks 0 and 1 have one seed, and rank 2 another.
void draw_masks() {
  const World world = lockstep::world_from(MPI_COMM_WORLD);
  at::manual_seed(world.rank() < 2 ? 77 : 78);
  const lockstep::DataParallel model(world, std::make_shared<torch::nn::Module>());
  say("rank ", world.rank(), " has the seed ", at::detail::getDefaultCPUGenerator().current_seed());
}

std::optional<World> lasting_world;

const std::map<std::string, std::function<void()>> kCases{
    {"sharded", [] { train_and_count(lockstep::world_from(MPI_COMM_WORLD), true, false); }},
    {"overlapped", [] { train_and_count(lockstep::world_from(MPI_COMM_WORLD), true, true); }},
    {"replicated", [] { train_and_count(lockstep::world_from(MPI_COMM_WORLD), false, false); }},
    {"launched", [] { train_and_count(World(), true, false); }},
    {"rank-ordered",
     [] { train_and_count(lockstep::world_from(MPI_COMM_WORLD, {.rank_ordered = true}), true, false); }},
    {"worlds", host_worlds},
    {"masks", draw_masks},
    {"failure", survive_a_failure},
    {"outlast", [] { lasting_world = lockstep::world_from(MPI_COMM_WORLD); }},
    {"null", [] { report([] { lockstep::world_from(MPI_COMM_NULL); }); }},
    {"frozen",
     [] {
       const World world =
           lockstep::world_from(MPI_COMM_WORLD, {.shared_memory = false, .timeout = lockstep::Seconds(2)});
       counts.reduced_floats = world.rank() == 1 ? -1 : 0;
       report([&] { world.all_reduce(at::ones({100000})); });
     }},
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): MPI's names

int MPI_Allreduce(const void* sent, void* received, int length, MPI_Datatype type, MPI_Op op, MPI_Comm communicator) {
  if (counts.reduced_floats < 0) static_cast<void>(std::raise(SIGSTOP));
  count(counts.reduced_floats, type == MPI_FLOAT ? length : 0);
  return PMPI_Allreduce(sent, received, length, type, op, communicator);
}

int MPI_Reduce_scatter(const void* sent, void* received, const int* lengths, MPI_Datatype type, MPI_Op op,
                       MPI_Comm communicator) {
  count(counts.reduced_floats, type == MPI_FLOAT ? total_of(lengths, communicator) : 0);
  return PMPI_Reduce_scatter(sent, received, lengths, type, op, communicator);
}

int MPI_Allgatherv(const void* sent, int length, MPI_Datatype sent_type, void* received, const int* lengths,
                   const int* starts, MPI_Datatype type, MPI_Comm communicator) {
  count(counts.gathered_bytes, total_of(lengths, communicator));
  return PMPI_Allgatherv(sent, length, sent_type, received, lengths, starts, type, communicator);
}

int MPI_Isend(const void* sent, int length, MPI_Datatype type, int to, int tag, MPI_Comm communicator,
              MPI_Request* request) {
  count(counts.sent_bytes, length);
  ++counts.sends;
  return PMPI_Isend(sent, length, type, to, tag, communicator, request);
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

int main(int /*argc*/, char** argv) {
  const std::string name = argv[1];
  const std::string level = argv[2];
  if (name == "null") report([] { lockstep::world_from(MPI_COMM_WORLD); });
  int granted = 0;
  if (level == "plain") {
    MPI_Init(nullptr, nullptr);
  } else {
    MPI_Init_thread(nullptr, nullptr, level == "multiple" ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED, &granted);
  }
  kCases.at(name)();
  MPI_Finalize();
  if (lasting_world) report([] { lasting_world->barrier(); });
}
