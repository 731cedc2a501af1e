"""Reads Lockstep's runs back with each vendor's own code. `./run test trackers` installs that."""

import contextlib
import csv
import json
import math
import os
import signal
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import stand_ins
from logged_jobs import isolate, logged_run, outputs, skip_without_curl, wait_for_server
from stand_ins import SECRET, new_run

from jobs import Job, free_port, listening_addresses, run, succeed, wait_until

pytestmark = [
    pytest.mark.skipif("LOCKSTEP_TRACKERS" not in os.environ, reason="./run test trackers installs the vendors' code"),
    pytest.mark.timeout(400),
]

VENDORS = Path(__file__).parent / "vendors"
QUIET = {
    "PYTHONPATH": VENDORS,
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "WANDB_ERROR_REPORTING": "false",
    "POLYAXON_DISABLE_ERRORS_REPORTING": "true",
    "POLYAXON_INTERVALS_COMPATIBILITY_CHECK": "-1",
    # The vendor's client does not repeat a request that found the server's database locked.
    "POLYAXON_DB_OPTIONS": '{"transaction_mode": "IMMEDIATE"}',
}
PROJECT = "a (b)+c&d é"

TRACKERS = {
    "online": ["mlflow", "visdom", "wandb", "clearml", "polyaxon"],
    "offline": ["tensorboard", "wandb", "clearml", "polyaxon", "jsonl", "csv"],
}
WAYS = [(mode, tracker) for mode, trackers in TRACKERS.items() for tracker in trackers]
ENDINGS = ["resumed", "stopped", "failed"]

# The names of a bare output, a tagged learning rate and a histogram.
NAMES = {
    "mlflow": ("train output", "gen lr group_0", None),
    "clearml": ("train, output", "gen/lr, 0", "weights, fc"),
    "polyaxon": ("train__output", "gen__lr__group_0", "weights__fc"),
    "csv": ("train/output", "gen/lr/group_0", None),
}
USUAL_NAMES = ("train/output", "gen/lr/group_0", "weights/fc")


def program(vendor, name="python"):
    return Path(os.environ["LOCKSTEP_TRACKERS"], vendor, "bin", name)


def only(paths):
    (path,) = paths
    return path


def read_jsonl(folder):
    found = new_run()
    for line in only(folder.glob("*.jsonl")).read_text().split("\n")[:-1]:
        record = json.loads(line, parse_constant=pytest.fail)
        if record["kind"] == "scalar":
            found["series"][record["name"]].append([record["step"], float(record["value"])])
        elif record["kind"] == "histogram":
            found["histograms"][record["name"]] = [record["step"], record["counts"]]
        elif record["kind"] == "parameters":
            found["parameters"] |= record["values"]
        else:
            found["status"] = record.get("status")
    return found


def read_csv(folder):
    def rows(name):
        with only(folder.glob(f"*/{name}.csv")).open(newline="") as file:
            return list(csv.DictReader(file))

    found = new_run()
    for row in rows("scalars"):
        found["series"][row["name"]].append([int(row["step"]), float(row["value"])])
    parameters = {row["name"]: row["value"] for row in rows("parameters")}
    return found | {"parameters": parameters, "status": only(rows("run"))["status"]}


class Lab:
    """The servers, and three runs in each mode, which log to all of its trackers at once."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.read_back = folder, stack, {}
        self.wandb = stack.enter_context(stand_ins.Wandb())
        self.clearml = stack.enter_context(stand_ins.ClearMl())
        self.ports = {name: free_port() for name in ("mlflow", "visdom", "polyaxon")}
        self.variables = QUIET | {
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{self.ports['mlflow']}",
            "VISDOM_SERVER_URL": "http://127.0.0.1",
            "VISDOM_PORT": self.ports["visdom"],
            "VISDOM_USERNAME": "user",
            "VISDOM_PASSWORD": SECRET,
            "POLYAXON_HOST": f"http://127.0.0.1:{self.ports['polyaxon']}",
            "POLYAXON_HOME": folder / "polyaxon",
            "POLYAXON_CONTEXT_ROOT": folder / "polyaxon",
            "WANDB_BASE_URL": self.wandb.address,
            "WANDB_API_KEY": SECRET,
            "CLEARML_API_HOST": self.clearml.address,
            "CLEARML_API_ACCESS_KEY": "key",
            "CLEARML_API_SECRET_KEY": SECRET,
        }
        self.servers = {
            "mlflow": self.start_mlflow(),
            "visdom": self.start([program("visdom"), VENDORS / "serve_visdom.py", self.ports["visdom"]]),
            "polyaxon": self.start([program("polyaxon"), VENDORS / "serve_polyaxon.py", self.ports["polyaxon"]]),
        }
        self.log_runs("offline", {})
        for name, page in (("mlflow", "health"), ("visdom", "health"), ("polyaxon", "api/v1/default/projects/list")):
            wait_for_server(self.servers[name], f"http://127.0.0.1:{self.ports[name]}/{page}")
            assert set(listening_addresses(self.servers[name].processes())) == {"0100007F"}
        self.log_runs("online", self.variables)

    def start(self, command):
        return self.stack.enter_context(Job(command, self.variables, cwd=self.folder))

    def start_mlflow(self):
        flags = ["--backend-store-uri", "sqlite:///mlflow.db", "--host", "127.0.0.1", "--workers", 1]
        return self.start([program("mlflow", "mlflow"), "server", *flags, "--port", self.ports["mlflow"]])

    def log_runs(self, mode, variables):
        def job(ending, status, *flags, **options):
            command = logged_run(self.folder / f"{mode}-{ending}", ",".join(TRACKERS[mode]), *flags, **options)
            ended = run([*command, "--project", PROJECT], variables)
            assert ended.status == status, ended.output
            assert SECRET not in ended.output
            assert "cannot start logging" not in ended.output, ended.output
            return ended

        # Killed with points beyond its checkpoint, restarted by the launcher, stopped, and resumed by hand.
        flags = ["--odd", "--kill-at", 25, "--flush-before-kill", "--stop-at", 33, "--iterations", 36]
        job("resumed", 75, *flags, ranks=2, restarts=1)
        assert "warning" not in job("resumed", 0, "--resume", "--iterations", 40, ranks=2).output
        job("stopped", 75, "--stop-at", 12)
        job("failed", 1, "--throw-at", 12, "--milliseconds", 300 if mode == "online" else 0, ranks=2)

    def ask(self, vendor, script, runs):
        answer = self.folder / "answer.json"
        succeed([program(vendor), VENDORS / f"{script}_{vendor}.py", answer, *runs], self.variables, cwd=self.folder)
        return json.loads(answer.read_text())

    def read_all(self, mode, tracker):
        names = [f"{mode}-{ending}" for ending in ENDINGS]
        folders = [self.folder / name / tracker for name in names]
        if tracker in ("jsonl", "csv"):
            return [(read_jsonl if tracker == "jsonl" else read_csv)(folder) for folder in folders]
        if mode == "offline" and tracker == "wandb":
            succeed(
                [program("wandb", "wandb"), "sync", *(only(one.iterdir()) for one in folders)],
                self.variables,
                cwd=self.folder,
            )
        if mode == "offline" and tracker == "clearml":
            self.ask("clearml", "use", [only(one.iterdir()) for one in folders])
        if tracker in ("wandb", "clearml"):
            return [getattr(self, tracker).read(name) for name in names]
        pattern = {"tensorboard": "*", "polyaxon": "runs/*"}.get(tracker)
        return self.ask(tracker, "read", names if mode == "online" else [only(one.glob(pattern)) for one in folders])

    def read(self, mode, tracker, ending="resumed"):
        if (mode, tracker) not in self.read_back:
            self.read_back[mode, tracker] = dict(zip(ENDINGS, self.read_all(mode, tracker), strict=True))
        return self.read_back[mode, tracker][ending]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        folder = tmp_path_factory.mktemp("trackers")
        isolate(patch, folder)
        skip_without_curl(folder / "probe")
        yield Lab(folder, stack)


@pytest.mark.parametrize(("mode", "tracker"), WAYS)
def test_a_killed_stopped_and_resumed_run_is_one_run_with_each_point_once(lab, mode, tracker):
    found = lab.read(mode, tracker)
    output, rate, histogram = NAMES.get(tracker, USUAL_NAMES)
    assert found["series"][output] == outputs(40)
    assert found["series"][rate] == [[step, step / 1024] for step in (10, 20, 30, 40)]
    assert found["histograms"] == ({histogram: [40, [2] * 64]} if histogram else {})
    assert [str(found["parameters"][name]) for name in ("rate", "model", "shuffle")] == ["0.5", "mlp", "True"]


@pytest.mark.parametrize(("mode", "tracker"), WAYS)
def test_the_status_tells_finished_stopped_and_failed_apart(lab, mode, tracker):
    expected = {
        "mlflow": ["FINISHED", "KILLED", "FAILED"],
        "wandb": [0, 143, 1],
        "polyaxon": ["succeeded", "stopped", "failed"],
        "clearml": ["completed" if mode == "online" else "finished", "stopped", "failed"],
    }.get(tracker, ["finished", "stopped", "failed"])
    assert [lab.read(mode, tracker, ending)["status"] for ending in ENDINGS] == expected
    for ending in ("stopped", "failed"):
        assert lab.read(mode, tracker, ending)["series"][NAMES.get(tracker, USUAL_NAMES)[0]][:11] == outputs(11)


@pytest.mark.parametrize(("mode", "tracker"), WAYS)
def test_nan_and_infinity_follow_the_trackers_rule(lab, mode, tracker):
    middle = {
        "mlflow": [math.nan, sys.float_info.max, -sys.float_info.max],
        "visdom": [None] * 3,
        "polyaxon": [None] * 3,
        "clearml": [],
    }.get(tracker, [math.nan, math.inf, -math.inf])
    found = lab.read(mode, tracker)["series"]["special, special" if tracker == "clearml" else "special"]
    assert repr([value and float(value) for _, value in found]) == repr([1.0, *middle, 5.0])


@pytest.mark.parametrize(("mode", "tracker"), WAYS)
def test_awkward_names_are_mapped_and_stay_apart(lab, mode, tracker):
    names = ["acc@1", "acc#1", "../up", "=SUM(A1)", '<b>"x",\n|', "größe 損失 🙂", "bad\ufffd", "_step", "train"]
    changes = {
        "mlflow": dict(enumerate(["acc_1", "acc_1_2", "_. up", "_SUM_A1_", "_b__x____", "größe 損失 _", "bad_"])),
        "polyaxon": dict(enumerate(["acc1", "acc1_2", "-__up", "SUMA1", "bx", "gre-", "bad"])),
        "clearml": {index: f"{name}, {name}" for index, name in enumerate(names)} | {2: ".., up"},
        "wandb": {7: "user/_step"},
        "csv": {3: "'=SUM(A1)"},
    }.get(tracker, {})
    found = lab.read(mode, tracker)
    for index, name in enumerate(names):
        assert found["series"][changes.get(index, name)] == [[1, index + 1]]


@pytest.mark.parametrize(("mode", "tracker"), WAYS)
def test_parameters_keep_their_text(lab, mode, tracker):
    parameters = lab.read(mode, tracker)["parameters"]
    assert parameters["note"] == ("'" if tracker == "csv" else "") + '=1+1 <script>"é"\n'
    assert str(parameters["seed"]) == str(2**60)
    assert parameters["long"] == "x" * {"mlflow": 6000}.get(tracker, 70_000)
    changed = lab.read(mode, tracker)["tags"] if tracker == "mlflow" else parameters
    assert float(changed["iterations"]) == 40
    if tracker == "mlflow":
        assert lab.read(mode, tracker)["project"] == PROJECT


def test_no_file_holds_a_credential(lab):
    files = [path for path in lab.folder.glob("online-*/**/*") if path.is_file()]
    assert any(path.suffix == ".safetensors" for path in files)
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


def test_hparams_has_the_latest_status(lab):
    statuses = [lab.read("offline", "tensorboard", ending)["hparams_status"] for ending in ENDINGS]
    assert statuses == ["STATUS_SUCCESS", "STATUS_UNKNOWN", "STATUS_FAILURE"]


def test_a_statistic_reaches_tensorboard(lab):
    series = lab.read("offline", "tensorboard")["series"]
    assert (series["s.sum"], series["s.count"]) == ([[1, 10]], [[1, 5]])


@pytest.mark.parametrize("fast", ["true", "false"])
def test_tensorboards_server_shows_a_resumed_run(lab, fast):
    logs, port = lab.folder / "offline-resumed" / "tensorboard", free_port()
    flags = ["--logdir", logs, "--host", "127.0.0.1", "--port", port, "--load_fast", fast]
    address = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?tag=train/output&run={only(logs.iterdir()).name}"

    def points():
        time.sleep(0.2)
        with contextlib.suppress(OSError), urllib.request.urlopen(address, timeout=5) as reply:
            return [point[1:] for point in json.load(reply)]

    with Job([program("tensorboard", "tensorboard"), *flags], QUIET) as server:
        wait_until(lambda: points() == outputs(40), lambda: f"40 points, not {points()}:\n{server.output}")


def test_live_wandb_sends_what_the_vendors_uploader_does(lab):
    live, uploaded = lab.read("online", "wandb"), lab.read("offline", "wandb")
    assert live["axes"] == uploaded["axes"]
    assert live["axes"]["train/output"] == "global_step"
    for found in (live, uploaded):
        assert (found["last"]["train/output"], found["last"]["acc@1"]) == (5, 1)


def test_clearml_requests_fit_the_vendors_schemas(lab):
    requests = lab.folder / "requests.json"
    requests.write_text(json.dumps(lab.clearml.requests_of_lockstep))
    assert only(lab.ask("clearml", "use", [requests])) > 40
    assert len(lab.clearml.projects) == 1


@pytest.mark.parametrize(
    ("tracker", "variable"),
    [("visdom", "VISDOM_PASSWORD"), ("wandb", "WANDB_API_KEY"), ("clearml", "CLEARML_API_SECRET_KEY")],
)
def test_a_wrong_credential_is_named_at_the_start(lab, tmp_path, tracker, variable):
    job = run(logged_run(tmp_path, tracker, "--required"), lab.variables | {variable: "wrong-secret"})
    assert job.status == 1
    assert f"cannot start logging to {tracker}" in only(job.errors)
    assert variable in only(job.errors)
    assert "wrong-secret" not in job.output


def test_training_goes_on_and_every_point_arrives_when_mlflow_stops_for_ten_seconds(lab):
    command = logged_run(lab.folder / "outage", "mlflow", "--iterations", 3000, "--milliseconds", 5)
    with Job([*command, "--finish-timeout", 150], lab.variables) as job:
        job.wait_for("Logging to MLflow")
        job.wait_for("iteration 300\n")
        for process in lab.servers["mlflow"].processes():
            os.kill(process, signal.SIGKILL)
        before = job.output.count("iteration ")
        time.sleep(10)
        assert job.output.count("iteration ") >= before + 3
        lab.servers["mlflow"] = lab.start_mlflow()
        assert job.finish(200).status == 0, job.output
    assert job.output.count("warning") == 1, job.output
    found = only(lab.ask("mlflow", "read", ["outage"]))
    assert (found["series"]["train output"], found["status"]) == (outputs(3000), "FINISHED")
