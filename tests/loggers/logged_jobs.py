"""Runs `logged_run` and the vendors' programs, with settings that keep them all on loopback."""

import os
import time
import urllib.error
import urllib.request

import pytest

from jobs import launch, run, wait_until

VENDOR_PREFIXES = ("MLFLOW_", "WANDB_", "CLEARML_", "TRAINS_", "VISDOM_", "POLYAXON_")


def isolate(patch, home):
    """Takes away the settings and logins of whoever runs the tests."""
    for name in list(os.environ):
        if name.startswith(VENDOR_PREFIXES) or name.lower().endswith("_proxy") or name.startswith(("NETRC", "XDG_")):
            patch.delenv(name)
    patch.setenv("HOME", str(home))
    for name in ("WANDB_BASE_URL", "CLEARML_API_HOST", "CLEARML_WEB_HOST", "CLEARML_FILES_HOST"):
        patch.setenv(name, "http://127.0.0.1:1")


def logged_run(folder, trackers, *flags, ranks=1, restarts=0):
    launcher = launch(ranks, "--max-restarts", restarts) if ranks > 1 or restarts else []
    return [*launcher, "logged_run", "--out", folder, "--name", folder.name, "--log", trackers, *flags]


def skip_without_curl(folder):
    if "LOCKSTEP_WITH_CURL=ON" in run(logged_run(folder, "mlflow")).output:
        pytest.skip("built without libcurl")


def outputs(last):
    return [[step, step / 8] for step in range(1, last + 1)]


def wait_for_server(job, address):
    def answers():
        assert job.process.poll() is None, job.output
        try:
            return urllib.request.urlopen(address, timeout=5).close() or True
        except urllib.error.HTTPError:
            return True
        except OSError:
            time.sleep(0.2)
            return False

    wait_until(answers, lambda: f"{address} of:\n{job.output}", 150)
