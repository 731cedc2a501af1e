"""How jobs cope with servers that are wrong, slow or gone. It needs none of the vendors' code."""

import email
import json
import re
import resource
import shutil
import ssl
import subprocess
import threading
import time
from collections import defaultdict
from pathlib import Path

import pytest
import stand_ins
from logged_jobs import isolate, logged_run, outputs, skip_without_curl
from stand_ins import SECRET

from jobs import Job, free_port, run, succeed


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


@pytest.fixture(scope="module")
def curl(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.mktemp("home"))
        skip_without_curl(tmp_path_factory.mktemp("probe"))


needs_curl = pytest.mark.usefixtures("curl")


class Mlflow(stand_ins.StandIn):
    """Takes everything, unless `trouble(path, headers)` gives a reply."""

    def __init__(self, trouble=lambda *_: None, tls=None):
        super().__init__(tls)
        self.trouble, self.points, self.created, self.logins = trouble, [], 0, set()
        self.variables = {"MLFLOW_TRACKING_URI": self.address, "MLFLOW_EXPERIMENT_ID": 0}

    def respond(self, path, headers, body):
        self.logins.add(headers.get("Authorization"))
        if reply := self.trouble(path, headers):
            return reply
        self.created += path.endswith("runs/create")
        metrics = json.loads(body).get("metrics", [])
        self.points += [[one["step"], one["value"]] for one in metrics if one["key"] == "train output"]
        info = {"run_id": "1", "experiment_id": "0"}
        return 200, {"run": {"info": info}, "run_info": info}


def points_in(path):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [[one["step"], one["value"]] for one in records if one.get("name") == "train/output"]


def kept_by(job):
    (path,) = re.findall("warning: .* kept in '(.*)'", job.output)
    return points_in(Path(path))


@needs_curl
def test_a_wrong_address_is_told_at_the_start_and_resuming_sends_what_was_kept(tmp_path):
    nowhere = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}"}
    job = succeed(logged_run(tmp_path, "mlflow", "--iterations", 100, "--milliseconds", 10), nowhere, timeout=20)
    assert re.search("(?s)cannot start logging to mlflow.*MLFLOW_TRACKING_URI.*iteration 100", job.output)
    assert kept_by(job) == outputs(100)
    with Mlflow() as server:
        succeed(logged_run(tmp_path, "mlflow", "--resume", "--iterations", 100), server.variables)
    assert server.points == outputs(100)
    assert not list((tmp_path / "mlflow").iterdir())


class MlflowOfRuns(stand_ins.StandIn):
    """Tells runs apart, by their names."""

    def __init__(self):
        super().__init__()
        self.points, self.statuses, self.is_open = defaultdict(list), {}, True
        self.variables = {"MLFLOW_TRACKING_URI": self.address, "MLFLOW_EXPERIMENT_ID": 0}

    def respond(self, _path, _headers, body):
        if not self.is_open:
            return 403, {}
        request = json.loads(body)
        name = request.get("run_name") or request["run_id"]
        metrics = request.get("metrics", [])
        self.points[name] += [[one["step"], one["value"]] for one in metrics if one["key"] == "train output"]
        if "status" in request:
            self.statuses[name] = request["status"]
        info = {"run_id": name, "experiment_id": "0"}
        return 200, {"run": {"info": info}, "run_info": info}


def new_run(folder, name, trackers, variables, *flags):
    shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    return run([*logged_run(folder, trackers, *flags), "--name", name], variables)


@needs_curl
def test_what_a_run_kept_goes_to_no_other_server_or_experiment(tmp_path):
    with MlflowOfRuns() as meant, MlflowOfRuns() as other:
        meant.is_open = False
        assert kept_by(new_run(tmp_path, "private", "mlflow", meant.variables, "--iterations", 5)) == outputs(5)
        meant.is_open = True
        elsewhere = new_run(tmp_path, "second", "mlflow", other.variables)
        new_run(tmp_path, "third", "mlflow", meant.variables | {"MLFLOW_EXPERIMENT_ID": 7})
        assert (other.points, meant.points) == ({"second": outputs(40)}, {"third": outputs(40)})

        destination, note = re.search("write '(.*)' to '(.*)'", elsewhere.output).groups()
        Path(note).write_text(destination)
        new_run(tmp_path, "fourth", "mlflow", other.variables)
        assert other.points["private"] == outputs(5)


def test_neptune_is_refused_by_name(tmp_path):
    job = run(logged_run(tmp_path, "jsonl,neptune"))
    assert job.status == 1
    assert "no tracker 'neptune', since its service has closed. Choose from clearml" in job.errors[0]


@needs_curl
def test_a_new_run_sends_what_earlier_ones_kept_to_their_own_runs(tmp_path):
    with MlflowOfRuns() as server:
        variables = server.variables
        server.is_open = False
        first = new_run(tmp_path, "first", "mlflow", variables, "--iterations", 5)
        assert "The next job that logs to this tracker" in first.output
        assert new_run(tmp_path, "second", "mlflow", variables, "--throw-at", 7).status == 1
        for trackers in ("none", "jsonl"):
            assert new_run(tmp_path, "between", trackers, {}).status == 0
        server.is_open = True
        assert new_run(tmp_path, "given", "mlflow", variables | {"MLFLOW_RUN_ID": "given"}).status == 0
        assert server.points == {"given": outputs(40)}
        for name in ("third", "fourth"):
            assert "warning" not in new_run(tmp_path, name, "mlflow", variables, "--iterations", 9).output
    lengths = {"first": 5, "second": 7, "given": 40, "third": 9, "fourth": 9}
    assert server.points == {name: outputs(length) for name, length in lengths.items()}
    assert server.statuses == dict.fromkeys(lengths, "FINISHED") | {"second": "FAILED"}
    assert not list((tmp_path / "mlflow").iterdir())
    assert sum(path.is_dir() for path in (tmp_path / ".logger").iterdir()) == 1


class Polyaxon(stand_ins.StandIn):
    """Fails each request `failures` times, as the real one does while its database is locked."""

    def __init__(self, failures):
        super().__init__()
        self.failures, self.failed, self.created, self.statuses = failures, 0, 0, []
        self.uploads = {}

    def respond(self, path, headers, body):
        if self.failed < self.failures:
            self.failed += 1
            return 405, b""
        self.failed = 0
        self.created += path.endswith("/runs")
        if path.endswith("/statuses"):
            self.statuses.append(json.loads(body)["condition"]["type"])
        if path.endswith("/artifact"):
            form = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body)
            place, file = form.get_payload()
            self.uploads[f"{json.loads(place.get_payload())['path']}/{file.get_filename()}"] = file.get_payload()
        return 200, {"uuid": "1"}


@needs_curl
def test_a_locked_polyaxon_is_asked_again_but_not_for_ever(tmp_path):
    with Polyaxon(failures=2) as server:
        job = succeed(logged_run(tmp_path / "passing", "polyaxon"), {"POLYAXON_HOST": server.address})
    assert "warning" not in job.output
    assert (server.created, server.statuses) == (1, ["running", "succeeded"])
    (folder,) = tmp_path.glob("passing/**/runs/*")
    assert server.uploads == {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*.plx")} != {}
    with Polyaxon(failures=1000) as server:
        job = succeed(logged_run(tmp_path / "lasting", "polyaxon"), {"POLYAXON_HOST": server.address})
    assert "HTTP 405" in job.output
    assert (server.failed, kept_by(job)) == (5, outputs(40))


@needs_curl
def test_visdom_gets_no_series_twice_when_it_refuses_another(tmp_path):
    class Visdom(stand_ins.StandIn):
        refused = "scalar/train/output"

        def respond(self, path, _headers, body):
            request = json.loads(body)
            if path == "/update" and request["win"] == self.refused:
                return 400, {}
            if path == "/update":
                steps[request["win"]] += request["data"][0]["x"]
            return 200, request.get("win", "").encode()

    steps = defaultdict(list)
    with Visdom() as server:
        variables = {"VISDOM_SERVER_URL": server.address}
        assert kept_by(succeed(logged_run(tmp_path, "visdom"), variables)) == outputs(40)
        server.refused = None
        succeed(logged_run(tmp_path, "visdom", "--resume"), variables)
    assert steps == {"scalar/gen/lr/group_0": [10, 20, 30, 40], "scalar/train/output": list(range(1, 41))}


@needs_curl
def test_points_queued_before_a_checkpoint_survive_sigkill(tmp_path):
    with Mlflow() as server:
        server.trouble = lambda path, _: "log-batch" in path and not (tmp_path / "killed").exists() and (503, {})
        flags = ["--kill-at", 25, "--milliseconds", 20]
        succeed(logged_run(tmp_path, "mlflow", *flags, restarts=1), server.variables)
    assert (server.points, server.created) == (outputs(40), 1)


@needs_curl
def test_a_server_that_hangs_holds_up_neither_training_nor_its_end(tmp_path):
    release = threading.Event()
    with Mlflow(lambda path, _: "create" not in path and release.wait(60) and (503, {})) as server:
        command = logged_run(tmp_path, "mlflow,jsonl", "--finish-timeout", 0.5, ranks=2)
        job = succeed(command, server.variables, timeout=20)
        release.set()
    assert job.output.count("warning") == 1
    assert kept_by(job) == points_in(next(tmp_path.glob("jsonl/*"))) == outputs(40)


@needs_curl
def test_a_busy_server_is_given_the_time_that_it_asks_for(tmp_path):
    times = []

    def busy_once(path, _):
        times.extend([time.monotonic()] * ("log-batch" in path))
        return len(times) == 1 and (429, {}, ("Retry-After", 2))

    with Mlflow(busy_once) as server:
        succeed(logged_run(tmp_path, "mlflow"), server.variables)
    assert server.points == outputs(40)
    assert times[1] - times[0] >= 2


@needs_curl
@pytest.mark.parametrize("way", ["token", "password", "address", "unescaped address"])
def test_credentials_are_sent_but_never_shown_even_if_the_server_repeats_them(tmp_path, way):
    with Mlflow(lambda _, headers: (401, {"got": headers["Authorization"], "means": SECRET})) as server:
        variables = {
            "token": {"MLFLOW_TRACKING_TOKEN": SECRET},
            "password": {"MLFLOW_TRACKING_USERNAME": "me", "MLFLOW_TRACKING_PASSWORD": SECRET},
            "address": {"MLFLOW_TRACKING_URI": server.address.replace("//", f"//%6De:{SECRET}@")},
            "unescaped address": {"MLFLOW_TRACKING_URI": server.address.replace("//", f"//me@lab#1:{SECRET}@")},
        }[way]
        job = succeed(logged_run(tmp_path, "mlflow"), server.variables | variables)
    login = stand_ins.basic("me@lab#1" if way == "unescaped address" else "me")
    assert server.logins == {f"Bearer {SECRET}" if way == "token" else login}
    assert "HTTP 401" in job.output
    assert SECRET not in job.output
    assert login.split()[1] not in job.output
    assert kept_by(job) == outputs(40)


@needs_curl
def test_a_server_may_have_a_path_with_an_at_sign(tmp_path):
    with Mlflow(lambda path, _: not path.startswith("/@127.0.0.1/api/") and (404, {})) as server:
        succeed(
            logged_run(tmp_path, "mlflow"), server.variables | {"MLFLOW_TRACKING_URI": f"{server.address}/@127.0.0.1/"}
        )
    assert (server.points, server.logins) == (outputs(40), {None})


@needs_curl
@pytest.mark.parametrize("server_is", ["away", "refusing", "taking"])
def test_a_password_that_reads_as_a_port_and_path_is_not_shown(tmp_path, server_is):
    with Mlflow(lambda path, _: server_is == "refusing" and (404, {"no such path": path})) as server:
        port = free_port() if server_is == "away" else server.server.server_port
        variables = server.variables | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}/{SECRET}@localhost"}
        job = succeed(logged_run(tmp_path, "mlflow"), variables)
    assert "http://***@localhost/" in job.output
    assert not re.search(rf"{SECRET}|(:|port ){port}\b", job.output)


@needs_curl
@pytest.mark.parametrize(
    "address",
    ["", "localhost:5000", f"http://localhost:{SECRET}/x@127.0.0.1", f"postgresql://me:{SECRET}@127.0.0.1/runs"],
)
def test_an_address_that_is_not_http_is_an_error(tmp_path, address):
    job = run(logged_run(tmp_path, "mlflow"), {"MLFLOW_TRACKING_URI": address})
    assert job.status == 1
    assert "needs the server's address in MLFLOW_TRACKING_URI" in job.errors[0]
    assert SECRET not in job.output


@needs_curl
@pytest.mark.parametrize(
    ("issued_to", "setting", "arrives"),
    [
        ("IP:127.0.0.1", None, False),
        ("IP:127.0.0.1", "trust", True),
        ("DNS:other.invalid", "trust", False),
        ("DNS:other.invalid", "insecure", True),
    ],
)
def test_certificates_are_verified(tmp_path, issued_to, setting, arrives):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=test",
    ]
    files = ["-addext", f"subjectAltName={issued_to}", "-out", certificate, "-keyout", key]
    subprocess.run([*request, *files], check=True, capture_output=True, timeout=30)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    variables = {
        "trust": {"MLFLOW_TRACKING_SERVER_CERT_PATH": certificate},
        "insecure": {"MLFLOW_TRACKING_INSECURE_TLS": "true"},
    }
    with Mlflow(tls=tls) as server:
        job = succeed(logged_run(tmp_path, "mlflow"), server.variables | variables.get(setting, {}))
    assert server.points == (outputs(40) if arrives else [])
    assert bool(server.logins) == arrives
    assert ("certificate" in job.output) == (not arrives or setting == "insecure")


@needs_curl
def test_clearml_logs_in_again_when_its_token_expires(tmp_path):
    with stand_ins.ClearMl() as server:
        variables = {
            "TRAINS_API_ACCESS_KEY": "key",
            "TRAINS_API_SECRET_KEY": SECRET,
            "CLEARML_API_HOST": server.address,
        }
        with Job(logged_run(tmp_path, "clearml", "--milliseconds", 50), variables) as job:
            job.wait_for("Logging to ClearML")
            server.renew_token()
            assert job.finish().status == 0
    assert server.read(tmp_path.name)["series"]["train, output"] == outputs(40)


@needs_curl
def test_wandb_uses_the_key_that_its_login_command_saved(tmp_path):
    with stand_ins.Wandb() as server:
        entries = {"other.invalid": "other-key", server.address.removeprefix("http://"): SECRET}
        (tmp_path / ".netrc").write_text(
            "".join(f"machine {host}\n  login user\n  password {key}\n" for host, key in entries.items())
        )
        succeed(logged_run(tmp_path, "wandb", "--project", "a/b"), {"WANDB_BASE_URL": server.address})
    assert server.read(tmp_path.name)["series"]["train/output"] == outputs(40)


@pytest.mark.parametrize("trouble", ["unreadable netrc", "offline in settings"])
def test_wandb_logs_offline_without_a_readable_key_or_if_its_settings_say_so(tmp_path, trouble):
    (tmp_path / ".netrc").mkdir()  # Even root cannot read this.
    variables = {}
    if trouble == "offline in settings":
        (tmp_path / ".config/wandb").mkdir(parents=True)
        (tmp_path / ".config/wandb/settings").write_text("[default]\nmode = offline\n")
        variables = {"WANDB_API_KEY": SECRET}
    assert "Logging to W&B offline" in succeed(logged_run(tmp_path, "wandb"), variables).output
    assert len(list(tmp_path.glob("wandb/offline-run-*/*.wandb"))) == 1


def test_a_run_resumes_with_other_trackers_and_a_refused_start_does_not_end_it(tmp_path):
    succeed(logged_run(tmp_path, "jsonl", "--iterations", 10))
    assert "holds checkpoints" in run(logged_run(tmp_path, "jsonl")).output
    succeed(logged_run(tmp_path, "none", "--resume", "--iterations", 20))
    succeed(logged_run(tmp_path, "csv,jsonl", "--resume", "--iterations", 30))
    (file,) = tmp_path.glob("jsonl/*")
    assert points_in(file) == outputs(10) + outputs(30)[20:]
    assert (tmp_path / "csv" / file.stem / "scalars.csv").read_text().count("train/output") == 10


def test_a_restart_before_the_first_checkpoint_continues_the_run(tmp_path):
    succeed(logged_run(tmp_path, "jsonl", "--kill-at", 5, "--flush-before-kill", restarts=1))
    (file,) = tmp_path.glob("jsonl/*")
    assert points_in(file) == outputs(40)


def test_the_example_logs_its_loss_rate_and_accuracy(tmp_path):
    flags = ["--out", tmp_path, "--model", "mlp", "--max-iters", 3, "--log", "jsonl,tensorboard"]
    job = succeed(["lockstep", "launch", "-n", 2, "train_images", *flags])
    assert f"tensorboard --logdir {tmp_path}/tensorboard" in job.output
    (file,) = tmp_path.glob("jsonl/*")
    records = [json.loads(line) for line in file.read_text().splitlines()]
    last = {one["name"]: (one["step"], one["value"]) for one in records if one["kind"] == "scalar"}
    assert set(last) == {"training/loss", "lr/group_0", "validation/loss", "validation/accuracy"}
    assert last["validation/accuracy"] == (3, json.loads((tmp_path / "summary.json").read_text())["test_accuracy"])
    assert records[-1]["status"] == "finished"


@needs_curl
def test_wandb_joins_its_sweep_and_keeps_to_a_rate(tmp_path):
    class Timed(stand_ins.Wandb):
        def respond(self, *request):
            times.append(time.monotonic())
            return super().respond(*request)

    times = []
    with Timed() as server:
        variables = {"WANDB_BASE_URL": server.address, "WANDB_API_KEY": SECRET, "WANDB_SWEEP_ID": "abc"}
        succeed(logged_run(tmp_path, "wandb", "--iterations", 12_000, "--no-checkpoints"), variables)
    assert [run["sweep"] for run in server.runs.values()] == ["abc"]
    assert server.read(tmp_path.name)["series"]["train/output"] == outputs(12_000)
    assert 25 < len(times) <= 21 + 2.5 * (times[-1] - times[0])


@needs_curl
def test_an_mlflow_that_wants_a_path_for_a_name_is_explained(tmp_path):
    refusal = {"error_code": "INVALID_PARAMETER_VALUE", "message": "An experiment name must be an absolute path"}
    with Mlflow(lambda path, _: "experiments/" in path and (400, refusal)) as server:
        output = succeed(logged_run(tmp_path, "mlflow", "--project", "plain"), server.variables).output
    assert "named by a path, and not 'plain'" in output


def test_a_limit_on_the_size_of_files_is_an_ordinary_error(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    job = succeed(logged_run(tmp_path, "csv", "--iterations", 6000, "--no-checkpoints"), preexec_fn=limit_files)
    assert "File too large" in job.output
    job = run(["train_images", "--out", tmp_path, "--model", "mlp", "--max-iters", 1], preexec_fn=limit_files)
    assert job.status == 1
    assert re.search("cannot write .*model.safetensors.*File too large", job.errors[0])


def test_after_a_full_disk_a_run_starts_again_and_repeats_no_row(tmp_path):
    if run(["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", tmp_path]).status != 0:
        pytest.skip("a small file system cannot be mounted here")
    script = """size=$1; shift
        mount -t tmpfs -o size=$size tmpfs "$0" && "$@" && "$@" && mount -o remount,size=9m "$0" && "$@" &&
        cat "$0"/csv/*/scalars.csv"""
    program = logged_run(tmp_path, "csv", "--iterations", 3000, "--no-checkpoints", "--resume")
    for kibibytes in range(64, 200, 8):
        output = succeed(["unshare", "--mount", "sh", "-c", script, tmp_path, f"{kibibytes}k", *program]).output
        steps = [int(step) for step in re.findall(r"^train/output,(\d+)", output, re.MULTILINE)]
        assert sorted(steps) == list(range(1, 3001)), kibibytes
