#include <cstdlib>
#include <map>
#include <numeric>

#include <lockstep/core/file.h>
#include <lockstep/core/flags.h>
#include <lockstep/distributed/backends/link.h>
#include <lockstep/distributed/startup/cores.h>
#include <lockstep/distributed/startup/launch_info.h>
#include <lockstep/distributed/startup/secret.h>
#include <lockstep/distributed/startup/slurm_hosts.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/distributed/watchdog/diagnosis.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

using detail::Launcher;
using Variables = std::map<std::string, std::string>;

detail::LaunchInfo detect(Variables variables, const Variables& more = {}) {
  variables.insert(more.begin(), more.end());
  return detail::detect_launch({[&](const std::string& name) {
    return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
  }});
}

auto place(const detail::LaunchInfo& info) {
  return std::tuple(info.launcher, info.rank, info.size);
}

const Variables kPlain{{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "node-a"}, {"MASTER_PORT", "1234"}};
const Variables kMpirun{{"OMPI_COMM_WORLD_RANK", "2"}, {"OMPI_COMM_WORLD_SIZE", "3"}};
const Variables kSrun{{"SLURM_PROCID", "5"},
                      {"SLURM_STEP_NUM_TASKS", "8"},
                      {"SLURM_STEP_NODELIST", "n[3-4]"},
                      {"SLURM_JOB_ID", "77"},
                      {"SLURM_STEP_ID", "0"}};

TEST(LaunchInfo, TheInnermostLauncherCounts) {
  EXPECT_EQ(place(detect({})), std::tuple(Launcher::None, 0, 1));
  EXPECT_EQ(place(detect(kPlain)), std::tuple(Launcher::Variables, 1, 2));
  EXPECT_EQ(place(detect(kMpirun, kSrun)), std::tuple(Launcher::Mpirun, 2, 3));
  EXPECT_EQ(place(detect(kSrun, {{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}})), std::tuple(Launcher::Srun, 5, 8));
  Variables nested = kPlain;
  nested.insert(kSrun.begin(), kSrun.end());
  EXPECT_EQ(place(detect(nested, {{"TORCHELASTIC_RUN_ID", "none"}})), std::tuple(Launcher::Torchrun, 1, 2));
  nested.insert(kMpirun.begin(), kMpirun.end());
  EXPECT_EQ(place(detect(nested, {{"LOCKSTEP_RESTART_COUNT", "0"}})), std::tuple(Launcher::Lockstep, 1, 2));
}

TEST(LaunchInfo, ABatchScriptWithoutSrunIsAlone) {
  EXPECT_EQ(place(detect({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}})), std::tuple(Launcher::None, 0, 1));
}

TEST(LaunchInfo, AnExportedWorldSizeLeavesTheRankToTheLauncher) {
  EXPECT_EQ(place(detect(kSrun, {{"WORLD_SIZE", "8"}})), std::tuple(Launcher::Srun, 5, 8));
  EXPECT_EQ(place(detect(kMpirun, {{"WORLD_SIZE", "3"}})), std::tuple(Launcher::Mpirun, 2, 3));
  EXPECT_TRUE(throws([] { detect(kSrun, {{"WORLD_SIZE", "64"}}); }, {"SLURM_STEP_NUM_TASKS=8", "WORLD_SIZE=64"}));
}

TEST(LaunchInfo, AnMpiexecInsideASlurmStepCounts) {
  const Variables proxy{{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}};
  EXPECT_EQ(place(detect(proxy, {{"PMI_RANK", "3"}, {"PMI_SIZE", "8"}})), std::tuple(Launcher::Mpirun, 3, 8));
  EXPECT_EQ(place(detect(kSrun, {{"PMI_RANK", "5"}, {"PMI_SIZE", "16"}})), std::tuple(Launcher::Mpirun, 5, 16));
  EXPECT_EQ(place(detect(proxy, {{"MV2_COMM_WORLD_RANK", "1"}, {"MV2_COMM_WORLD_SIZE", "2"}})),
            std::tuple(Launcher::Mpirun, 1, 2));
}

TEST(LaunchInfo, PmisVariablesYieldToAnInnerStepAndToAWrapper) {
  EXPECT_EQ(place(detect(kSrun, {{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}, {"PMI_JOBID", "77.0"}})),
            std::tuple(Launcher::Srun, 5, 8));
  Variables wrapped = kPlain;
  wrapped.insert({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "2"}});
  EXPECT_EQ(place(detect(wrapped, kSrun)), std::tuple(Launcher::Variables, 1, 2));
}

TEST(LaunchInfo, OneOfSeveralProcessesDoesNotTrainAlone) {
  for (const auto& variable :
       Variables{{"PMIX_RANK", "1"}, {"LOCAL_RANK", "2"}, {"PET_NNODES", "1:4"}, {"FLUX_JOB_SIZE", "2"}}) {
    EXPECT_TRUE(throws([&] { detect({variable}); }, {variable.first, "one of several"}));
    EXPECT_EQ(detect({variable}, {{"RANK", "0"}, {"WORLD_SIZE", "1"}}).size, 1);
  }
  EXPECT_EQ(detect({{"PMIX_RANK", "0"}, {"LOCAL_RANK", "-1"}, {"PET_NNODES", "1"}}).size, 1);
}

TEST(LaunchInfo, SrunGivesTheMasterUnlessItIsSet) {
  EXPECT_EQ(detect(kSrun).master_address, "n3");
  EXPECT_NE(detect(kSrun).master_port, detect({{"SLURM_STEP_ID", "1"}}, kSrun).master_port);
  const auto chosen = detect(kSrun, {{"MASTER_ADDR", "fast"}, {"MASTER_PORT", "9"}});
  EXPECT_EQ(std::pair(chosen.master_address, chosen.master_port), std::pair(std::string("fast"), 9));
}

TEST(LaunchInfo, WrongVariablesAreNamed) {
  EXPECT_TRUE(throws([] { detect({{"RANK", "one"}}, kPlain); }, {"RANK is 'one'"}));
  EXPECT_TRUE(throws([] { detect({{"RANK", "-1"}}, kPlain); }, {"RANK is '-1'"}));
  EXPECT_TRUE(throws([] { detect({{"RANK", "2"}}, kPlain); }, {"RANK=2", "WORLD_SIZE=2"}));
  EXPECT_TRUE(throws([] { detect({{"MASTER_PORT", "70000"}}, kPlain); }, {"MASTER_PORT is '70000'", "65535"}));
  EXPECT_TRUE(throws([] { detect({{"WORLD_SIZE", "2"}}); }, {"WORLD_SIZE is set, but RANK is not"}));
  EXPECT_TRUE(throws([] { detect({{"RANK", "0"}, {"WORLD_SIZE", "2"}}); }, {"MASTER_ADDR is not set"}));
  EXPECT_TRUE(throws([] { detect(kPlain, kMpirun); }, {"OMPI_COMM_WORLD_RANK=2", "RANK=1"}));
}

TEST(SlurmNodeList, GivesItsFirstHost) {
  for (const auto& [list, host] : Variables{{"n[1,2]", "n1"},
                                            {"a,b,c", "a"},
                                            {"gpu-a-[008-010]", "gpu-a-008"},
                                            {"x,y[01,03]", "x"},
                                            {"rack[2-3]-n[07,9].hpc,z", "rack2-n07.hpc"}}) {
    EXPECT_EQ(detail::first_slurm_host(list), host);
  }
  for (const char* list :
       {"", ",a", "a,", "n[", "n[]", "n[1", "n1]", "n[a]", "n[1-]", "n[3-1]", "n[[1]]", "a b", "a,b[1"}) {
    EXPECT_TRUE(throws([&] { detail::first_slurm_host(list); }, {"malformed"})) << list;
  }
}

std::vector<int> cores(int first, int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

int threads(const std::vector<std::vector<int>>& cores_by_rank, int rank = 0, std::optional<double> quota = {}) {
  return detail::threads_for(detail::core_share(cores_by_rank, rank, quota));
}

TEST(Threads, FollowTheCoresThatARankReallyHas) {
  EXPECT_EQ(threads(std::vector(4, cores(0, 16))), 4);
  EXPECT_EQ(threads(std::vector(3, cores(0, 18))), 6);
  EXPECT_EQ(threads(std::vector(3, cores(0, 16))), 5);
  EXPECT_EQ(threads(std::vector(8, cores(0, 2))), 1);
  EXPECT_EQ(threads({cores(0, 1), cores(1, 1)}), 1);
  EXPECT_EQ(threads({cores(0, 8), cores(0, 8), cores(8, 8)}, 1), 4);
  EXPECT_EQ(threads({cores(0, 8), cores(0, 8), cores(8, 8)}, 2), 8);
  EXPECT_EQ(threads(std::vector(2, cores(0, 64)), 0, 3.25), 3);
}

TEST(Threads, RanksShareTheCoresBesideTheirGpus) {
  const std::map<int, int> numa_node_of_core{{0, 0}, {1, 0}, {2, 0}, {3, 1}, {4, 1}, {5, 1}};
  using Shares = std::vector<std::vector<int>>;
  EXPECT_EQ(detail::cores_near_gpus(numa_node_of_core, {1, 0, 1}), (Shares{{3}, {0, 1, 2}, {4, 5}}));
  EXPECT_EQ(detail::cores_near_gpus(numa_node_of_core, {0, -1}), Shares());
  EXPECT_EQ(detail::cores_near_gpus(numa_node_of_core, {0, 0, 0, 0}), Shares());
}

TEST(Threads, RanksOnTheHardwareThreadsOfOneCoreHaveThemAllTogether) {
  std::map<int, std::vector<int>> cores{{0, {8}}, {1, {1, 9}}};
  detail::add_cpus(cores, {{0, {0}}, {1, {1, 9}}, {2, {2}}});
  EXPECT_EQ(detail::cpus_of(cores), (std::vector{0, 8, 1, 9, 2}));
}

TEST(Threads, TheQuotaIsTheTightestOfTheControlGroups) {
  const TemporaryFolder root;
  EXPECT_EQ(detail::cpu_quota(root.path()), std::nullopt);
  write_file(root / "proc/self/cgroup", "0::/job/step\n");
  write_file(root / "sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  EXPECT_EQ(detail::cpu_quota(root.path()), std::nullopt);
  write_file(root / "sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  write_file(root / "sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(detail::cpu_quota(root.path()), 2.5);

  write_file(root / "proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n");
  write_file(root / "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "150000\n");
  write_file(root / "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(detail::cpu_quota(root.path()), 1.5);
}

TEST(Addresses, ASharedSubnetComesFirstAndOurOwnNever) {
  const std::vector<detail::Interface> own{{"docker0", "172.17.0.1", 16}, {"eth1", "198.51.100.7", 24}};
  EXPECT_EQ(detail::rank_addresses({"172.17.0.1", "203.0.113.5", "198.51.100.6"}, own),
            (std::vector<std::string>{"198.51.100.6", "203.0.113.5"}));
}

TEST(Diagnosis, BlamesTheFirstToDieAndNotTheRankThatNoticed) {
  using enum detail::RankStatus::State;
  const auto verdict = detail::diagnose({detail::Alarm::Kind::Transport, 2, "connection reset"},
                                        {{Waiting, "barrier()"}, {Dead}, {DeadLater}}, Seconds(1));
  EXPECT_EQ(verdict.culprits, std::vector{1});
  EXPECT_TRUE(holds(verdict.message_for(0), {"rank 1 died", "rank 0: waiting in barrier()"}));
}

TEST(Flags, ANameThatIsTakenOrMalformedIsAnError) {
  Flags flags;
  int64_t number = 0;
  bool is_on = false;
  flags.add("--seed", number, "");
  EXPECT_TRUE(throws([&] { flags.add("--seed", is_on, ""); }, {"--seed was added twice"}));
  EXPECT_TRUE(throws([&] { flags.add("--a b", number, ""); }, {"cannot add the flag '--a b'"}));
}

TEST(Secrets, ASignatureIsHmacSha256) {
  const detail::Secret secret("Jefe");  // Test case 2 of RFC 4231.
  const std::string signature = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
  EXPECT_EQ(secret.sign("what do ya want for nothing?"), signature);
  EXPECT_TRUE(secret.has_signed("what do ya want for nothing?", signature));
  EXPECT_FALSE(secret.has_signed("what do ya want for nothing?", ""));
  EXPECT_FALSE(secret.has_signed("something else", signature));
}

TEST(Secrets, OnlyWhatWasSealedWithOneIsUnsealedByIt) {
  const detail::Secret secret("ours");
  for (const std::vector<uint8_t>& plain : {std::vector<uint8_t>(), std::vector<uint8_t>{1, 2, 3}}) {
    const std::vector<uint8_t> sealed = secret.seal(plain);
    EXPECT_EQ(secret.unseal(sealed), plain);
    EXPECT_NE(secret.seal(plain), sealed);
    EXPECT_FALSE(secret.derive("another purpose").unseal(sealed));
    EXPECT_FALSE(secret.unseal(plain));
    for (size_t place = 0; place < sealed.size(); ++place) {
      std::vector<uint8_t> changed = sealed;
      ++changed[place];
      EXPECT_FALSE(secret.unseal(changed));
    }
  }
}

TEST(MpiVariables, TcpIsTurnedOffOnlyWhereAllRanksAreKnownToShareANode) {
  if (!detail::mpi_version()) GTEST_SKIP() << "built without MPI";
  const auto has_tcp_with = [](const Variables& variables) {
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
    detail::set_mpi_variables();
    const bool has_tcp = !detail::process_variable("OMPI_MCA_btl");
    for (const auto& [name, value] : variables) unsetenv(name.c_str());
    unsetenv("OMPI_MCA_btl");
    return has_tcp;
  };
  EXPECT_TRUE(has_tcp_with({}));
  EXPECT_TRUE(has_tcp_with({{"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}}));
  EXPECT_FALSE(has_tcp_with({{"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}}));
}

}  // namespace
}  // namespace lockstep::testing
