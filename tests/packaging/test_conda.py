"""The conda package of build/dist/conda, in a fresh environment. `./run test conda` runs this."""

import os
import shutil
from pathlib import Path

import pytest

from jobs import MPIRUN, succeed
from tiny_jobs import JOBS, assert_learns

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("conda") / "environment"
    conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]))
    channels = ["--override-channels", "--channel", (ROOT / "build/dist/conda").as_uri(), "--channel", "conda-forge"]
    succeed([conda, "create", "--yes", "--prefix", prefix, *channels, "lockstep-torch"], timeout=900)
    yield prefix
    shutil.rmtree(prefix)


@pytest.mark.parametrize("task", JOBS)
def test_each_task_trains_under_mpirun(environment, task, tmp_path, monkeypatch):
    for name in ("LOCKSTEP_PYTHON", "PYTHONPATH", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", f"{environment / 'bin'}:{os.defpath}")
    summary = assert_learns(task, tmp_path, ["lockstep"], [*MPIRUN, "--bind-to", "none", "-np", 2])
    assert summary["ranks"] == 2
