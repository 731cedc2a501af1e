"""What the commands do with a run's folder, with Python, and under launchers."""

import contextlib
import csv
import io
import json
import os
import pty
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

import lockstep_jobs
from elastic import ElasticJob
from jobs import CORES, MPIRUN, Job, free_port, launch, run, succeed, wait_until

NO_PYTHON = {"LOCKSTEP_PYTHON": "/no/such/python"}
JOB = ["task=supervised", "model=m.pt2", "data=d", "out=out", "batch_size=16", "epochs=3", "exact=4"]
TRAIN = ["lockstep", "train", *JOB]
PREPARE = ["lockstep", "prepare", *JOB]
ENDLESS = [*TRAIN, "epochs=1e6", "ranks=1", "checkpoint_every=20"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, small_model, class_data):
    """A folder with the model, the data and their finished run."""
    folder = tmp_path_factory.mktemp("finished")
    shutil.copy(small_model, folder / "m.pt2")
    shutil.copytree(class_data, folder / "d")
    succeed([*TRAIN, "ranks=1"], NO_PYTHON, cwd=folder)
    return folder


@pytest.fixture
def here(tmp_path, finished, monkeypatch):
    """The current folder, with copies of the model and the data."""
    shutil.copytree(finished, tmp_path / "here", ignore=shutil.ignore_patterns("out"))
    monkeypatch.chdir(tmp_path / "here")
    return Path.cwd()


@pytest.fixture
def copied(here, finished):
    """With a copy of the run too."""
    return shutil.copytree(finished / "out", here / "out")


def summary_in(out):
    return json.loads(Path(out, "summary.json").read_text())


def weights_in(out):
    return Path(out, "model/model.safetensors").read_bytes()


def contents_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def assert_mistake(job, *fragments):
    assert job.status == 2, job.output
    assert job.output.count("error:") == 1, job.output
    for fragment in fragments:
        assert fragment in job.output


def output_of(*words, **options):
    return subprocess.run(
        ["lockstep", *words], stdout=subprocess.PIPE, text=True, check=True, timeout=120, **options
    ).stdout


# The run's folder


def test_a_finished_job_says_so_and_changes_nothing_wherever_it_lies_now(copied):
    for litter in [".DS_Store", "Thumbs.db", "train.log"]:
        Path("d", litter).write_text("new")
    Path("d").rename("moved")
    before = contents_of(copied)
    as_chosen = ["data=moved", "validation=0.1", "loss=cross_entropy", "optimizer=adamw"]
    for command in [[*TRAIN, *as_chosen, "ranks=2", "shard=parameters"], ["lockstep", "train", "out/job.yaml"]]:
        said = re.search(r"already finished\. .* validation loss ([\d.]+\d)", succeed(command, NO_PYTHON).output)
        assert float(said[1]) == pytest.approx(summary_in(copied)["validation_loss"], rel=1e-3)
    assert contents_of(copied) == before


def test_another_job_is_refused_and_overwrites_nothing(copied):
    job_file = copied / "job.yaml"
    job_file.write_text(job_file.read_text().replace("epochs: 3", "epochs: 4"))
    before = contents_of(copied)
    assert_mistake(run(["lockstep", "train", job_file]), "epochs was 3 and is now 4", "another out")
    assert_mistake(run([*TRAIN, "seed=1", "clip=2"]), "seed was 0 and is now 1; clip was 0.0 and is now 2.0")
    assert_mistake(run([*TRAIN, "data=typo"]), "data was d and is now typo")
    targets = np.load("d/targets.npy")
    targets[50] = (targets[50] + 1) % 3
    np.save("d/targets.npy", targets)
    assert_mistake(run(TRAIN), "data had other contents")
    assert contents_of(copied) == before


def test_a_change_deep_in_a_large_file_shows(here):
    with open("d/table.csv", "w") as table:
        table.write("some text,0\n" * 500_000)
        table.flush()
        succeed(PREPARE)
        table.seek(12 * 333_333 + 10)
        table.write("1")
    assert "Preparing" in succeed(PREPARE).output


def test_a_job_that_saved_nothing_gives_way_and_its_preparation_is_reused(here, finished):
    prepared = succeed([*PREPARE, "seed=5"])
    assert "rows to train on" in prepared.output
    assert "lockstep train out/job.yaml" in prepared.output
    assert "Preparing" in succeed([*PREPARE, "lr=0.5"]).output
    assert "Preparing" not in succeed([*TRAIN, "ranks=1"]).output
    assert weights_in("out") == weights_in(finished / "out")


def test_a_changed_job_gets_its_own_defaults_but_keeps_an_edited_one(here):
    def filled(folder):
        return yaml.safe_load(Path(folder, "job.yaml").read_text())

    succeed([*PREPARE, "out=first"])
    succeed([*PREPARE, "out=fresh", "optimizer=sgd"])
    succeed(["lockstep", "prepare", "first"])
    Path("first/job.yaml").write_text(Path("first/job.yaml").read_text().replace("warmup: 0.1", "warmup: 0.3"))
    assert filled("first")["lr"] != filled("fresh")["lr"]
    succeed(["lockstep", "prepare", "first", "optimizer=sgd"])
    assert filled("first") == filled("fresh") | {"warmup": 0.3}


def test_the_filled_job_file_repeats_the_run_on_the_default_ranks(copied):
    succeed(["lockstep", "train", "out/job.yaml", "out=d/again", "ranks=auto"], NO_PYTHON)
    assert weights_in("d/again") == weights_in(copied)
    assert summary_in("d/again")["ranks"] in range(min(CORES, 2), 16 // 4 + 1)
    assert "already finished" in succeed(TRAIN).output  # A run within the data is no change of them.


@pytest.mark.parametrize("name", ["job.yaml", "model/config.json", "checkpoints/last.pt"])
def test_the_users_own_files_are_not_overwritten(here, name):
    (here / name).parent.mkdir(exist_ok=True)
    (here / name).write_text("mine")
    before = contents_of(here)
    assert_mistake(run([*TRAIN, "out=."]), f"would overwrite '{Path(name).parts[0]}'")
    assert contents_of(here) == before


def test_a_run_among_the_pictures_is_refused(here):
    assert_mistake(run([*TRAIN, "task=image-classification", "out=d/run"]), "it would become a class")
    assert not Path("d/run").exists()


def test_a_run_that_would_pass_for_its_model_is_refused(here):
    assert_mistake(run([*TRAIN, "model=gpt2", "out=gpt2"]), "it would be taken for the job's model")


def test_a_second_command_is_refused_until_the_first_is_killed_and_then_resumes(here):
    with Job([*ENDLESS, "ranks=2"]) as first:
        wait_until(lambda: list(here.glob("out/checkpoints/checkpoint-*")), lambda: first.output)
        assert_mistake(run(ENDLESS), "another command is using 'out'")
        first.process.kill()
        first.finish()
    assert_mistake(run([*ENDLESS, "lr=1"]), "holds the work of another job")
    assert_mistake(run(["lockstep", "predict", "out", "d"]), "has not finished", "lockstep train out/job.yaml")
    with Job(ENDLESS, NO_PYTHON) as again:
        again.wait_for("Resum")
        assert "Preparing" not in again.output


# Python


@pytest.fixture
def python(here, tmp_path):
    """Variables under which the model `net.py:build` is "exported" by running that file, without torch."""
    package = shutil.copytree(Path(lockstep_jobs.__file__).parent, tmp_path / "path/lockstep_jobs")
    (package.parent / "torch.py").write_text("def manual_seed(seed): print('seeded with', seed)")
    (package / "supervised.py").write_text(
        "import os, shutil, time\n"
        "from .errors import JobError\n"
        "def export(request, folder):\n"
        "    shutil.copy('m.pt2', folder / 'model.pt2')\n"
        "    exec(open('net.py').read())\n"
        "    return {}\n"
    )
    return {"PYTHONPATH": package.parent}


WAIT = "print('exporting', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)"


def test_a_prepared_folder_trains_elsewhere_without_python_or_the_model(here, python, finished):
    Path("net.py").write_text("print('RANK' in os.environ, os.environ['HF_HUB_DISABLE_TELEMETRY'])")
    Path("json.py").write_text("raise SystemExit('shadowed')")
    assert_mistake(run([*PREPARE, "model=net.py:build"], NO_PYTHON), "LOCKSTEP_PYTHON", "lockstep prepare")
    assert not Path("out").exists()
    with open("printed", "w") as printed:
        job = succeed([*launch(1), *PREPARE, "model=net.py:build", "lr=0.5"], python, stdout=printed)
    assert "seeded with 0\nFalse 1\n" in job.output
    assert not Path("printed").read_text()

    shutil.copytree("out/prepared", "far/out/prepared")
    assert_mistake(run([*TRAIN, "model=net.py:build"], NO_PYTHON, cwd="far"), "far/d")
    shutil.copytree("d", "far/d")
    succeed([*TRAIN, "model=net.py:build", "ranks=1"], NO_PYTHON, cwd="far")
    assert weights_in("far/out") == weights_in(finished / "out")


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("raise JobError('row 3 is wrong')", 2, "error: row 3 is wrong\n"),
        ("raise ModuleNotFoundError(name='PIL')", 2, "-m pip install pillow\n"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", 1, "out of memory"),
    ],
)
def test_a_failure_in_python_is_told_and_leaves_nothing(here, python, code, status, message):
    Path("net.py").write_text(code)
    job = run([*TRAIN, "model=net.py:build"], python)
    assert (job.status, "Traceback" in job.output) == (status, code == "1 / 0"), job.output
    assert message in job.output
    assert not Path("out").exists()


@pytest.mark.parametrize("kill", [os.killpg, os.kill])
def test_an_interrupted_preparation_ends_python_and_passes_for_nothing(here, python, kill):
    Path("net.py").write_text(WAIT)
    with Job([*PREPARE, "model=net.py:build"], python, start_new_session=True) as job:
        job.wait_for("exporting")
        kill(job.process.pid, signal.SIGINT if kill is os.killpg else signal.SIGKILL)
        assert job.finish().output.endswith("exporting\n")
    assert not Path("out/prepared").exists()
    succeed(PREPARE)
    assert not list(here.glob("out/.partial*"))


# Launchers


def test_mpi_ranks_wait_past_their_timeout_for_one_preparation(here, python, finished):
    Path("net.py").write_text("print('exporting'); time.sleep(6)")
    job = succeed([*MPIRUN, "-np", 2, *TRAIN, "model=net.py:build", "timeout=5", "ranks=3"], python)
    assert job.output.count("exporting") == 1
    assert summary_in("out")["ranks"] == 2
    assert weights_in("out") == weights_in(finished / "out")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("lrr=1", "no key 'lrr'"),
        ("data=absent", "no such file"),
        ("lr=1$RANK", "lr: 10.0 on rank 0, but 11.0 on rank 1"),
    ],
)
def test_launched_ranks_tell_a_mistake_once(here, word, message):
    assert_mistake(run([*launch(2), "sh", "-c", " ".join([*TRAIN, word])]), message)


def test_a_batch_script_and_sruns_shell_are_not_launchers(here):
    batch = {"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_JOB_ID": 7}
    succeed([*TRAIN, "ranks=2"], batch)
    assert summary_in("out")["ranks"] == 2
    terminal = pty.openpty()
    shell = batch | {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PTY_PORT": 1}
    assert "already finished" in succeed(TRAIN, shell, stdin=terminal[1]).output
    for end in terminal:
        os.close(end)


def test_a_node_with_its_own_disk_gets_the_preparation_but_keeps_another_run(here, finished):
    other = shutil.copytree(finished, here.parent / "other")
    (other / "m.pt2").unlink()

    def on_two_nodes(*words):
        cluster = ["--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
        with contextlib.ExitStack() as stack:
            commands = [
                [*launch(ranks, *cluster, "--node-rank", node), *TRAIN, *words] for node, ranks in enumerate([1, 2])
            ]
            jobs = [
                stack.enter_context(Job(it, NO_PYTHON, cwd=folder))
                for it, folder in zip(commands, [here, other], strict=True)
            ]
            return [job.finish() for job in jobs]

    assert_mistake(on_two_nodes("seed=1")[0], "holds the work of another job: seed was 0 and is now 1")
    assert weights_in(other / "out") == weights_in(finished / "out")
    shutil.rmtree(other / "out")
    jobs = on_two_nodes()
    assert [job.status for job in jobs] == [0, 0], [job.output for job in jobs]
    assert (other / "out/prepared/model.pt2").read_bytes() == (here / "m.pt2").read_bytes()
    assert weights_in("out") == weights_in(finished / "out")


def test_an_elastic_job_takes_in_a_node_that_has_only_the_data(here):
    with ElasticJob(here, f"127.0.0.1:{free_port()}", ["--nnodes", "1:2"], []) as job:
        job.program = [*ENDLESS, "model=../m.pt2", "data=../d", "checkpoint_every=1e9"]
        first = job.start_first("a")
        first.wait_for("Epoch")
        job.start("b")
        first.wait_for(r"(?s)Sending.*on 2 ranks.*Resum")
        assert first.output.count("Preparing") == 1


# A finished run


def test_predict_and_evaluate_print_only_their_result_from_a_moved_run_with_an_edited_job_file(copied, tmp_path):
    scores = json.loads(output_of("evaluate", "out"))
    assert scores["validation_loss"] == pytest.approx(summary_in(copied)["validation_loss"], rel=1e-5)

    moved = copied.rename(tmp_path / "moved")
    (moved / "job.yaml").write_text((moved / "job.yaml").read_text().replace("cross_entropy", "l1"))
    before = contents_of(moved)
    (tmp_path / "scratch").mkdir()
    variables = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    rows = list(
        csv.DictReader(io.StringIO(output_of("predict", moved, "d", "batch_size=7", "device=cpu", env=variables)))
    )
    accuracy = np.mean([int(row["prediction"]) for row in rows] == np.load("d/targets.npy"))
    assert json.loads(output_of("evaluate", moved, "data=d"))["validation_accuracy"] == pytest.approx(accuracy)
    assert contents_of(moved) == before
    assert not list((tmp_path / "scratch").glob("lockstep*"))


def test_what_is_no_finished_run_is_named(copied):
    assert_mistake(run(["lockstep", "predict", "out/model", "d"]), "Give its folder, 'out'")
    assert_mistake(run(["lockstep", "evaluate", "d"]), "'d' is not a run's folder")
    assert_mistake(run(["lockstep", "predict", "out"]), "nothing to predict")
