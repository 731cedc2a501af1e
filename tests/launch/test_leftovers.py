"""What becomes of ranks whose mpirun has been killed."""

import re
import signal
from pathlib import Path

from jobs import MPIRUN, Job, launch, name_of, wait_until


def test_ranks_remove_the_shared_memory_of_a_killed_mpirun():
    with Job([*MPIRUN, "-np", 2, "scenario", "--case", "loop"]) as job:
        job.wait_for("looping")
        maps = "".join(Path(f"/proc/{one}/maps").read_text() for one in job.processes() if name_of(one) == "scenario")
        files = {Path(name) for name in re.findall(r"/dev/shm/\S+$", maps, re.MULTILINE)}
        job.process.kill()
        job.finish()
    assert files
    assert [file for file in files if file.exists()] == []


def test_the_death_of_intels_script_saves_and_stops_the_job(tmp_path):
    """Like Intel's mpirun, the script exports a mark, starts the real launcher, and handles no signal."""
    script = ["sh", "-c", 'export I_MPI_MPIRUN=mpirun; "$@"; exit $?', "mpirun"]
    program = ["resumable", "--out", tmp_path, "--epochs", 1000, "--pause", 0.05]
    with Job([*script, *launch(2), *program]) as job:
        wait_until(lambda: list(tmp_path.glob("checkpoints/checkpoint-*")), lambda: job.output)
        job.process.send_signal(signal.SIGUSR1)
        job.wait_for(r"Stopped by a signal after iteration \d+, and saved")
        wait_until(lambda: not job.processes(), "the ranks to end")
