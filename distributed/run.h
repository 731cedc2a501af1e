#pragma once

#include <functional>

#include <lockstep/core/exit_status.h>
#include <lockstep/core/flags.h>
#include <lockstep/distributed/world.h>

namespace lockstep {

using Program = std::function<void(World&)>;

/// Runs `program` as one rank of a job, and returns the status for `main` to exit with.
///
/// If any rank throws, dies or freezes, the cause is printed once on each node, and every rank returns a failure. A
/// rank that is too busy to notice has its process ended five seconds later.
int run(const WorldOptions& options, const Program& program);

/// The same, with options from the command line: --device, --backend, --no-shared-memory, --timeout, --seed,
/// --log-all-ranks, --rank-ordered, --cuda-tf32, --cuda-autotune, --exact and --exact-threads. It answers --help, and
/// refuses a misspelling of one of those. Other arguments are left to the program.
int run(int argc, const char* const* argv, const Program& program);

/// The same, also parsing the program's own `flags`, which need other names than those. It refuses unknown flags.
int run(int argc, const char* const* argv, Flags& flags, const Program& program);

/// The same, for a program that declines some of what joining a job does to its process.
int run(int argc, const char* const* argv, Flags& flags, const ProcessSetup& process, const Program& program);

}  // namespace lockstep
