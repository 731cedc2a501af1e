// Times the sum of float32 tensors with Lockstep and with MPI, in turns. It runs under mpirun, and prints a line of
// JSON for each size and round.

#include <chrono>
#include <functional>
#include <map>

#include <ATen/ops/zeros.h>
#include <mpi.h>

#include <lockstep/distributed/run.h>

#include "referee.h"

namespace {

using Clock = std::chrono::steady_clock;

struct Way {
  at::Tensor input;
  at::Tensor output;
  std::function<void()> reduce;
};

void check_sum(const lockstep::World& world, const std::string& name, const Way& way) {
  way.input.fill_(world.rank() + 1);
  way.reduce();
  if (!way.output.eq(world.size() * (world.size() + 1) / 2).all().item<bool>()) {
    throw std::runtime_error(name + " gave a wrong sum");
  }
}

/// With `refills`, each rank writes its tensor before each call, which moves it into that rank's cache.
double microseconds_per_call(const lockstep::World& world, const Way& way, int64_t calls, bool refills) {
  Clock::duration total{};
  for (int64_t call = -1; call < calls; ++call) {
    if (refills || call < 0) {
      way.input.zero_();
      world.barrier();
    }
    const Clock::time_point start = Clock::now();
    way.reduce();
    if (call >= 0) total += Clock::now() - start;
  }
  const double own = std::chrono::duration<double, std::micro>(total).count() / static_cast<double>(calls);
  return world.all_reduce(own, lockstep::ReduceOp::Max);
}

void time_size(const lockstep::World& world, int64_t bytes, int64_t rounds) {
  const int count = static_cast<int>(bytes / 4);
  const at::Tensor plain = at::zeros({count});
  const at::Tensor other = at::zeros({count});
  const at::Tensor allocated = world.allocate({count});
  const auto with_mpi = [count](const void* input, void* output) {
    return [=] { MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); };
  };
  const std::map<std::string, Way> ways{
      {"allocated", {allocated, allocated, [&] { world.all_reduce(allocated); }}},
      {"any tensor", {plain, plain, [&] { world.all_reduce(plain); }}},
      {"MPI in place", {plain, plain, with_mpi(MPI_IN_PLACE, plain.data_ptr())}},
      {"MPI out of place", {plain, other, with_mpi(plain.data_ptr(), other.data_ptr())}}};
  for (const auto& [name, way] : ways) check_sum(world, name, way);

  const int64_t calls = std::max<int64_t>(3, (int64_t{64} << 20U) / bytes);
  for (int64_t round = 0; round < rounds; ++round) {
    nlohmann::json figures{{"bytes", bytes}};
    for (const auto& [name, way] : ways) {
      figures["repeated"][name] = microseconds_per_call(world, way, calls, false);
      figures["refilled"][name] = microseconds_per_call(world, way, calls, true);
    }
    Referee(world, {}).report(figures);
  }
}

}  // namespace

int main(int argc, char** argv) {
  int64_t rounds = 5;
  lockstep::Flags flags("Times all-reduce beside MPI's.");
  flags.add("--rounds", rounds, "For each size", 1);
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    if (world.backend() != lockstep::Backend::Mpi) throw std::runtime_error("start this program with mpirun");
    for (const int64_t kibibytes : {64, 1 << 10, 25 << 10, 100 << 10}) time_size(world, kibibytes << 10U, rounds);
  });
}
