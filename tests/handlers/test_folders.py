"""Folders that cannot keep a run, that are locked, or whose copies are on a node that is late."""

import fcntl
import os
import shutil
import signal

from elastic import ElasticJob, kill, send_to_node, undisturbed
from jobs import Job, assert_one_error, free_port, launch, run, succeed, wait_until

# As on gcsfuse's buckets without a hierarchy, files can be renamed and folders cannot.
FLAT_BUCKET = """
#include <cerrno>
#include <cstdio>
#include <fcntl.h>
#include <sys/stat.h>

extern "C" int rename(const char* from, const char* to) noexcept {
  struct stat status{};
  if (stat(from, &status) != 0 || !S_ISDIR(status.st_mode)) return renameat(AT_FDCWD, from, AT_FDCWD, to);
  errno = ENOTSUP;
  return -1;
}
"""


def test_a_folder_in_which_none_can_be_renamed_is_refused_before_training(tmp_path):
    (tmp_path / "bucket.cpp").write_text(FLAT_BUCKET)
    succeed([os.environ.get("CXX", "c++"), "-shared", "-fPIC", "bucket.cpp", "-o", "bucket.so"], cwd=tmp_path)
    job = run([*launch(2), "env", f"LD_PRELOAD={tmp_path}/bucket.so", "resumable", "--out", tmp_path])
    assert "from iteration" not in job.output
    assert_one_error(job, f"no checkpoint could be kept in '{tmp_path}/checkpoints'", "cannot rename a folder")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [".lock"]


def test_a_restart_waits_out_a_dead_nodes_lock_and_names_the_file(tmp_path):
    path = tmp_path / "checkpoints/.lock"
    path.parent.mkdir()
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with Job([*launch(1, "--max-restarts", 1), "resumable", "--out", tmp_path]) as job:
            wait_until(lambda: "Waiting up to" in job.output or job.process.poll() is not None, "the restart")
            fcntl.flock(lock, fcntl.LOCK_UN)
            assert job.finish().status == 0, job.output
    assert f"has locked '{path}'" in job.errors[0]


def test_a_job_that_is_refused_leaves_the_folder_to_its_owner(tmp_path):
    def attempt(job, restarts, *flags):
        """One of that job's attempts, as its launcher starts it."""
        variables = [f"LOCKSTEP_JOB_ID={job}", f"LOCKSTEP_RESTART_COUNT={restarts}"]
        return run([*launch(1), "env", *variables, "resumable", "--out", tmp_path, *flags])

    assert attempt("first", 0, "--max-iters", 4).status == 0
    assert "holds checkpoints of an earlier run" in attempt("second", 0).output
    assert "does not fit this run" in attempt("third", 0, "--resume", "--optimizer", "muon").output
    assert "from iteration 4" in attempt("first", 1).output


def test_an_elastic_job_that_has_lost_its_disk_waits_for_the_node_with_the_copies(tmp_path):
    flags = ["--exact", 2, "--epochs", 20]
    with ElasticJob(tmp_path, f"127.0.0.1:{free_port()}", ["--nnodes", "2:3"], flags) as job:
        first = job.start_first("a")
        nodes = {name: job.start(name) for name in "bc"}
        job.await_training(3)
        (copy, *_) = wait_until(lambda: list(tmp_path.glob("*/out/checkpoints/copies/*/.lineage")), "a copy")
        keeper = nodes.pop(copy.relative_to(tmp_path).parts[0])
        (other,) = nodes.values()
        send_to_node(keeper, signal.SIGSTOP)
        kill(first)
        shutil.rmtree(tmp_path / "a")
        job.start_first("a").wait_for("knows of copies|from iteration")
        send_to_node(keeper, signal.SIGCONT)
        result = job.finish(keeper, other)
    assert job.starts[0] > 0
    assert result == undisturbed(tmp_path, *flags)
