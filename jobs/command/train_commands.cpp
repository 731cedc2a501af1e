#include <c10/core/CachingDeviceAllocator.h>

#include <lockstep/core/log.h>
#include <lockstep/distributed/run.h>
#include <lockstep/distributed/startup/launch_info.h>
#include <lockstep/jobs/command/commands.h>
#include <lockstep/jobs/command/joint_setup.h>
#include <lockstep/jobs/command/preparation.h>
#include <lockstep/jobs/command/python.h>
#include <lockstep/jobs/command/ranks.h>
#include <lockstep/jobs/command/run_state.h>
#include <lockstep/jobs/training/training.h>

namespace lockstep::jobs {
namespace {

bool is_under_launcher() {
  return detail::detect_launch().launcher != detail::Launcher::None;
}

Prepared fill_prepared_job(Job& job) {
  Prepared prepared = prepared_in({job.path("out")});
  fill_defaults(job, prepared);
  return prepared;
}

void train_and_complete(const World& world, const Job& job, const Prepared& prepared) {
  train(world, job, prepared);
  if (!world.device().is_cpu()) c10::getDeviceAllocator(world.device().type())->emptyCache();  // Python may need it.
  run_patiently(world.labelled("the completion of the result"), [&] {
    if (world.rank() != 0) return;
    complete_run(job, prepared, python_for(job));
    log::info(describe_result({job.path("out")}));
  });
}

void train_prepared_job(const World& world, Job job) {
  const Prepared prepared = fill_prepared_job(job);
  train_and_complete(world, job, prepared);
}

void tell_what_is_prepared(const Job& job) {
  const RunFolder folder{job.path("out")};
  for (const auto& note : prepared_in(folder).facts.value("notes", std::vector<std::string>()))
    log::info(printable(note));
  log::info("The job is prepared. Here, or wherever you copy ", quote(shown_path(folder.root)),
            ", train it with: lockstep train ", shown_path(folder.job()));
}

/// The ranks meet even if the job cannot be read, so that a mistake is told once, and none is left waiting.
int join_launched_ranks(const CommandWords& words, const std::function<void(const World&, const Job&)>& then) {
  std::optional<Job> job;
  std::optional<std::string> mistake;
  try {
    job = Job::parse(words);
  } catch (const Error& error) {
    mistake = error.what();
  }
  bool has_met = false;
  std::optional<RunLock> lock;
  const int status = run(job ? world_options_of(*job) : WorldOptions{.device = DeviceKind::Cpu}, [&](World& world) {
    has_met = true;
    try {
      run_patiently(world.labelled(kPreparationLabel), [&] {
        if (mistake) throw Error(*std::exchange(mistake, std::nullopt));
      });
      if (!set_up_run_jointly(world, *job, lock)) return;
    } catch (const detail::SharedError& error) {
      // The status for a mistake would end an elastic job, which can go on without a newcomer that fails.
      if (error.origin != 0 && detail::detect_launch().is_elastic) throw;
      if (world.local_rank() == 0) print_mistake(error.what());
      mistake = error.what();
      return;
    }
    if (job->at("ranks").is_number() && job->get<int>("ranks") != world.local_size())
      log::info("The launcher has started the ranks, so ranks=", job->get<int>("ranks"), " does not count");
    world.set_seed(world.seed());  // Trying the model may have drawn from rank 0's generator.
    then(world, *job);
  });
  if (mistake && !has_met) print_mistake(*mistake);
  return mistake && has_met ? kExitUsage : status;
}

/// The ranks read the run's own job file, since the user's may have been edited during the preparation.
[[noreturn]] void become_launcher(int ranks, const RunFolder& folder) {
  const std::string launcher = beside_this_program("lockstep");
  become_command({launcher, "launch", "--standalone", "-n", std::to_string(ranks), beside_this_program("lockstep-job"),
                  "rank", folder.job()});
  detail::fail_with_errno("cannot run ", quote(launcher), ", which must be beside this program");
}

}  // namespace

int train_command(const CommandWords& words) {
  if (is_under_launcher()) return join_launched_ranks(words, train_prepared_job);
  Job job = Job::parse(words);
  gpus_for(job);  // A mistake in them shows before the preparation.
  std::optional<RunLock> lock;
  set_up_run(job, RunLock::new_token(), lock);
  if (!lock) return kExitSuccess;
  const Prepared prepared = fill_prepared_job(job);
  const int ranks = ranks_for(job, prepared);
  if (ranks == 1) return run(world_options_of(job), [&](World& world) { train_and_complete(world, job, prepared); });
  lock->keep_across_exec();
  become_launcher(ranks, {job.path("out")});
}

int rank_command(const CommandWords& words) {
  const Job job = Job::parse(words);
  return run(world_options_of(job), [&](World& world) { train_prepared_job(world, job); });
}

int prepare_command(const CommandWords& words) {
  if (is_under_launcher())
    return join_launched_ranks(words, [](const World&, const Job& job) { tell_what_is_prepared(job); });
  const Job job = Job::parse(words);
  std::optional<RunLock> lock;
  set_up_run(job, RunLock::new_token(), lock);
  if (lock) tell_what_is_prepared(job);
  return kExitSuccess;
}

}  // namespace lockstep::jobs
