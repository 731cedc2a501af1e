// Training inside an MPI program. Some ranks solve Burgers' equation, and stream what they compute to the others, which
// train a network to do several of the solver's steps at once. Run it as: mpirun -np 4 surrogate

#include <cmath>
#include <iostream>
#include <numbers>
#include <random>
#include <vector>

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <lockstep/distributed/mpi.h>
#include <lockstep/lockstep.h>

namespace {

constexpr int kCells = 64;  // Of each solver's part of the ring.
constexpr int kLeap = 4;    // The solver's steps for one of the network's.
constexpr int kWindow = 2 * kLeap + 1;
constexpr int kSamples = kCells - 2 * kLeap;

/// The world's first ranks solve, and the rest train.
struct Roles {
  int solvers;
  int trainers;

  [[nodiscard]] int trainer_of(int solver) const { return solvers + solver % trainers; }
};

/// One rank's part of a periodic velocity field, with a neighbour's cell at each end.
class Solver {
 public:
  explicit Solver(MPI_Comm ring) : ring_(ring) {
    MPI_Comm_rank(ring, &rank_);
    MPI_Comm_size(ring, &size_);
  }

  /// All ranks draw the same waves.
  void restart() {
    std::uniform_real_distribution<float> uniform(-0.3F, 0.3F);
    std::ranges::fill(velocity_, uniform(random_));
    for (const int waves : {2, 5}) {
      const float height = uniform(random_);
      for (int cell = 1; cell <= kCells; ++cell) {
        const float place = static_cast<float>(cell) / kCells;
        velocity_[cell] +=
            height * std::sin(2 * std::numbers::pi_v<float> * static_cast<float>(waves) * place + height);
      }
    }
  }

  void step() {
    const int left = (rank_ + size_ - 1) % size_;
    const int right = (rank_ + 1) % size_;
    MPI_Sendrecv(&velocity_[1], 1, MPI_FLOAT, left, 0, &velocity_.back(), 1, MPI_FLOAT, right, 0, ring_,
                 MPI_STATUS_IGNORE);
    MPI_Sendrecv(&velocity_[kCells], 1, MPI_FLOAT, right, 0, velocity_.data(), 1, MPI_FLOAT, left, 0, ring_,
                 MPI_STATUS_IGNORE);
    const std::vector<float> old = velocity_;
    for (int cell = 1; cell <= kCells; ++cell) {
      const float transport = (old[cell + 1] * old[cell + 1] - old[cell - 1] * old[cell - 1]) / 8;
      velocity_[cell] += (old[cell + 1] - 2 * old[cell] + old[cell - 1]) / 5 - transport;
    }
  }

  [[nodiscard]] std::span<const float> cells() const { return std::span(velocity_).subspan(1, kCells); }

 private:
  MPI_Comm ring_;
  int rank_ = 0;
  int size_ = 1;
  std::mt19937 random_{1};  // NOLINT(cert-msc32-c, cert-msc51-cpp): runs are to repeat
  std::vector<float> velocity_ = std::vector<float>(kCells + 2);
};

/// Sends the field before and after each leap. These ranks never call Lockstep.
void solve(MPI_Comm ring, int trainer, int64_t leaps) {
  Solver solver(ring);
  for (int64_t leap = 0; leap < leaps; ++leap) {
    if (leap % 2 == 0) solver.restart();
    std::vector<float> pair(solver.cells().begin(), solver.cells().end());
    for (int step = 0; step < kLeap; ++step) solver.step();
    std::ranges::copy(solver.cells(), std::back_inserter(pair));
    MPI_Send(pair.data(), 2 * kCells, MPI_FLOAT, trainer, 0, MPI_COMM_WORLD);
  }
}

/// A window of cells for each sample, and how its middle one changes. A trainer without a solver gets no rows.
lockstep::Batch receive_batch(const Roles& roles, int own_rank) {
  std::vector<at::Tensor> windows{at::empty({0, kWindow})};
  std::vector<at::Tensor> changes{at::empty({0, 1})};
  for (int solver = 0; solver < roles.solvers; ++solver) {
    if (roles.trainer_of(solver) != own_rank) continue;
    const at::Tensor pair = at::empty({2, kCells});
    MPI_Recv(pair.data_ptr(), 2 * kCells, MPI_FLOAT, solver, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    windows.push_back(pair[0].unfold(0, kWindow, 1));
    changes.push_back(pair[1].sub(pair[0]).narrow(0, kLeap, kSamples).unsqueeze(1));
  }
  return {at::cat(windows), at::cat(changes)};
}

void train(MPI_Comm trainers, const Roles& roles, int own_rank, int64_t leaps) {
  const lockstep::World world = lockstep::world_from(trainers);
  at::set_num_threads(1);  // The threads and the generators are this program's to set.
  at::manual_seed(world.rank());
  const lockstep::DataParallel model(
      world, torch::nn::Sequential(torch::nn::Linear(kWindow, 64), torch::nn::GELU(), torch::nn::Linear(64, 1)));
  lockstep::AdamW optimizer(model, {.weight_decay = 0});
  auto trainer = lockstep::supervised_trainer(model, optimizer, lockstep::mean_squared_error);
  trainer.attach(lockstep::Scheduler(lockstep::Schedule::linear(0.02, 0, leaps)));
  trainer.attach(lockstep::ProgressBar());
  const auto next = [&](int64_t /*leap*/) { return receive_batch(roles, own_rank).to(world.device()); };
  const int64_t held_out = leaps / 10;
  trainer.run(std::views::iota(held_out, leaps) | std::views::transform(next));

  auto evaluator = lockstep::supervised_evaluator(model);
  evaluator.attach("explained", lockstep::R2Score());
  evaluator.run(std::views::iota(int64_t{0}, held_out) | std::views::transform(next));
  lockstep::log::info("On ", world, ", the surrogate explains ", double(evaluator.state().metrics.at("explained")),
                      " of the change in new fields");
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  try {
    int64_t solvers = size / 2;
    int64_t leaps = 3000;
    lockstep::Flags flags("Trains a surrogate of a solver while that runs. Start it with mpirun, on 2 ranks or more.");
    flags.add("--solvers", solvers, "The ranks that solve. The others train", 1);
    flags.add("--leaps", leaps, "Batches that each solver sends", 10);
    if (const auto help = flags.parse(argc, argv)) {
      if (rank == 0) std::cout << *help;
      return MPI_Finalize();
    }
    if (solvers < 1 || solvers >= size)
      throw lockstep::Error("it needs a rank that solves and one that trains. Use mpirun -np 4");
    const Roles roles{static_cast<int>(solvers), size - static_cast<int>(solvers)};
    MPI_Comm peers = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank < solvers ? 0 : 1, rank, &peers);
    rank < solvers ? solve(peers, roles.trainer_of(rank), leaps) : train(peers, roles, rank, leaps);
    MPI_Comm_free(&peers);
  } catch (const std::exception& error) {
    lockstep::log::error(error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);  // The solvers would wait for ever.
  }
  return MPI_Finalize();
}
