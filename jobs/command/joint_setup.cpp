#include <lockstep/jobs/command/joint_setup.h>

#include <algorithm>
#include <future>
#include <thread>

#include <lockstep/core/log.h>
#include <lockstep/distributed/job_identity.h>
#include <lockstep/handlers/checkpoint/ranks.h>
#include <lockstep/jobs/command/preparation.h>
#include <lockstep/jobs/command/run_state.h>
#include <lockstep/jobs/command/values.h>

namespace lockstep::jobs {
namespace {

namespace fs = std::filesystem;

/// Paths may differ between nodes, and a model's folder may be on only one.
void check_ranks_have_one_job(const World& world, const Job& job) {
  Identity identity;
  for (const Key& key : job.keys()) {
    if (key.kind == Key::Kind::Path || key.name == "ranks") continue;
    std::string word = job.has(key.name) ? word_for(job.at(key.name)) : "not set";
    if (key.kind == Key::Kind::NameOrPath) word = fs::path(word).filename();
    if (key.kind == Key::Kind::PathOrShare && word.starts_with('/')) word = "a path";
    identity.set(key.name, printable(word));
  }
  detail::check_same_identity(world, identity, "Give all of them the same job");
}

/// Whether a folder that rank 0 does not see needs its prepared/. Throws if the job may not have that folder.
bool lacks_prepared(const RunFolder& run, const RunRecord& wanted) {
  protect_users_files(run);
  const std::optional<RunRecord> own = RunRecord::of(run);
  if (!own) return true;
  protect_saved_run(run, changed_keys(own->preparation, wanted.preparation));
  protect_saved_run(run, changed_keys(own->training, wanted.training));
  return own->text() != wanted.text();
}

/// From rank 0's `folder` to that of each rank that passes one.
void broadcast_folder(const World& world, const std::optional<fs::path>& folder) {
  const bool sends = world.rank() == 0;
  const bool receives = !sends && folder;
  for (auto entry = sends ? fs::recursive_directory_iterator(*folder) : fs::recursive_directory_iterator();;) {
    const std::string name =
        world.broadcast(entry == end(entry) ? "" : entry->path().lexically_relative(*folder).string());
    if (name.empty()) return;
    if (world.broadcast(sends && entry->is_directory())) {
      if (receives) prepare_folder(*folder / name);
    } else {
      detail::broadcast_file(world, 0, sends ? entry->path() : fs::path(),
                             receives ? std::optional(*folder / name) : std::nullopt);
    }
    if (sends) ++entry;
  }
}

}  // namespace

void run_patiently(const World& ranks, const std::function<void()>& work) {
  std::future<void> done = std::async(std::launch::async, work);
  // Each look is a short collective, so no rank waits in one for long.
  for (Seconds pause(0.001); ranks.all_reduce(done.wait_for(Seconds(0)) != std::future_status::ready);
       pause = std::min(pause * 1.5, Seconds(0.1))) {
    std::this_thread::sleep_for(pause);
  }
  std::string mistake;
  try {
    done.get();
  } catch (const Error& error) {
    mistake = error.what();
  }
  const std::vector<std::string> all = ranks.all_gather(mistake);
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (!all[rank].empty())
      throw detail::SharedError((rank == 0 ? "" : detail::concat("on rank ", rank, ", ")) + all[rank], rank);
  }
}

bool set_up_run_jointly(const World& world, const Job& job, std::optional<RunLock>& lock) {
  check_ranks_have_one_job(world, job);
  const RunFolder run{job.path("out")};
  const bool leads = world.rank() == 0;
  const std::string token = world.broadcast(RunLock::new_token());
  run_patiently(world.labelled(kPreparationLabel), [&] {
    if (leads) set_up_run(job, token, lock);
  });
  if (!world.broadcast(lock.has_value())) return false;

  const std::string record = world.broadcast(leads ? RunRecord::of(run)->text() : "");
  bool lacks = false;
  run_patiently(world.labelled(kPreparationLabel), [&] {
    if (!leads) lacks = lock.emplace(run, token).is_held() && lacks_prepared(run, RunRecord::parse(record));
  });
  if (!world.all_reduce(lacks)) return true;
  log::info("Sending ", quote(shown_path(run.prepared())), " to the nodes that do not see it");
  if (lacks) {
    replace_folder(run.prepared(), [&](const fs::path& folder) { broadcast_folder(world, folder); });
  } else {
    broadcast_folder(world, leads ? std::optional(run.prepared()) : std::nullopt);
  }
  world.barrier();
  return true;
}

}  // namespace lockstep::jobs
