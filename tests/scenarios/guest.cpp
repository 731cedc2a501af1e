// Prints which parts of the process joining a job has changed, when it declines those that the arguments name.

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <iostream>
#include <map>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/ones.h>

#include <lockstep/core/environment.h>
#include <lockstep/core/file.h>
#include <lockstep/distributed/run.h>
#include <lockstep/distributed/startup/cores.h>
#include <lockstep/kernels/kernels.h>

namespace {

using lockstep::ProcessSetup;

constexpr int kOwnThreads = 5;
constexpr uint64_t kOwnSeed = 77;
constexpr rlim_t kOwnFileLimit = 500;

bool is_ignored(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action.sa_handler == SIG_IGN;
}

rlimit file_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit;
}

/// By default glibc maps a block of this size by itself.
bool keeps_large_blocks() {
  const size_t mapped_before = mallinfo2().hblks;
  const at::Tensor block = at::ones({30 << 20}, at::kByte);
  return mallinfo2().hblks == mapped_before;
}

bool has_other_kernels() {
  at::embedding_dense_backward(at::ones({4, 64}), at::ones({4}, at::kLong), 1 << 17, -1, false);
  return lockstep::detail::replaced_calls > 0;
}

bool has_other_threads() {
  const auto is_moved = [](const std::filesystem::path& thread) {
    return lockstep::detail::cpus_by_core(std::stoi(thread.filename())) != lockstep::detail::cpus_by_core();
  };
  return at::get_num_threads() != kOwnThreads ||
         std::ranges::any_of(std::filesystem::directory_iterator("/proc/self/task"), is_moved);
}

struct Part {
  bool ProcessSetup::* option;
  std::function<bool()> is_changed;
};

const std::map<std::string, Part> kParts{
    {"kernels", {&ProcessSetup::replace_kernels, has_other_kernels}},
    {"allocator", {&ProcessSetup::tune_allocator, keeps_large_blocks}},
    {"generators",
     {&ProcessSetup::seed_generators, [] { return at::detail::getDefaultCPUGenerator().current_seed() != kOwnSeed; }}},
    {"threads", {&ProcessSetup::set_threads, has_other_threads}},
    {"signals", {&ProcessSetup::ignore_signals, [] { return is_ignored(SIGPIPE) || is_ignored(SIGXFSZ); }}},
    {"files", {&ProcessSetup::raise_file_limit, [] { return file_limit().rlim_cur != kOwnFileLimit; }}},
    {"variables",
     {&ProcessSetup::set_variables, [] { return lockstep::detail::process_variable("OMPI_MCA_btl").has_value(); }}}};

}  // namespace

int main(int argc, char** argv) {
  std::string declined;
  lockstep::Flags flags;
  flags.add("--decline", declined, "One part, or all");
  ProcessSetup process;
  for (const std::string_view word : std::span(argv, argc)) {
    if (word == "all") process = ProcessSetup::none();
    if (const auto part = kParts.find(std::string(word)); part != kParts.end()) process.*part->second.option = false;
  }

  at::set_num_threads(kOwnThreads);
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(kOwnSeed);
  const rlimit limit{kOwnFileLimit, file_limit().rlim_max};
  setrlimit(RLIMIT_NOFILE, &limit);
  for (const int signal : {SIGPIPE, SIGXFSZ}) static_cast<void>(std::signal(signal, SIG_DFL));

  return lockstep::run(argc, argv, flags, process, [](const lockstep::World& world) {
    if (world.all_reduce(1) != 2 || world.rank() != 0) return;
    lockstep::write_file("written", "text");
    std::cout << "changed:";
    for (const auto& [name, part] : kParts) std::cout << (part.is_changed() ? " " + name : "");
    std::cout << '\n';
  });
}
