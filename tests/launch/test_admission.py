"""Who may join a job: secrets, the addresses that are listened on, and launchers of other jobs."""

import re
import socket
import stat
import sys
from contextlib import ExitStack

import pytest

from jobs import MPIRUN, Job, free_port, launch, listening_addresses, run, succeed, wait_until
from namespaces import ADDRESSES, NoNamespacesError, inside, linked_hosts

SECRET = {"LOCKSTEP_SECRET": "0123456789abcdef"}
OTHER_SECRET = {"LOCKSTEP_SECRET": "fedcba9876543210"}
PRINT_PLACE = ["sh", "-c", "echo place $RANK of $WORLD_SIZE"]
OVER_GLOO = ["scenario", "--case", "threads", "--no-shared-memory"]

# Only the resolver knows it for loopback, so it counts as a host name.
NAME = "127.1"

# FROM_ADDRESS FROM_PORT TO_ADDRESS TO_PORT FOLDER: passes on one connection, and keeps what each side said.
FORWARDER = """
import select, socket, sys
listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
print("forwarding", flush=True)
guest, host = listener.accept()[0], socket.create_connection((sys.argv[3], int(sys.argv[4])))
while True:
    for source in select.select([guest, host], [], [])[0]:
        if not (said := source.recv(65536)):
            sys.exit()
        with open(sys.argv[5] + ("/guest" if source is guest else "/host"), "ab") as record:
            record.write(said)
        (host if source is guest else guest).sendall(said)
"""


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CONFIG_HOME", "LOCKSTEP_SECRET"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def stack():
    with ExitStack() as cleanup:
        yield cleanup


@pytest.fixture
def hosts(stack):
    try:
        return [inside(name) for name in stack.enter_context(linked_hosts())]
    except NoNamespacesError as error:
        pytest.skip(str(error))


def elastic(nodes, host, port, *flags):
    return launch(1, "--nnodes", nodes, "--rdzv-endpoint", f"{host}:{port}", "--last-call", 0, *flags)


def start(stack, command, variables=None, until="waiting for nodes", **options):
    job = stack.enter_context(Job(command, variables, **options))
    job.wait_for(until)
    return job


def test_beyond_loopback_only_those_who_share_the_home_or_its_secret_are_admitted(stack, tmp_path):
    command = [*elastic("3:4", NAME, free_port()), *PRINT_PLACE]
    first = start(stack, command)
    for variables in ({"HOME": tmp_path / "other"}, SECRET):
        stranger = run(command, variables, timeout=20)
        assert stranger.status == 2
        assert "has another secret than this launcher" in stranger.output
    (file,) = (tmp_path / "home/.config/lockstep").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    second = stack.enter_context(Job(command))
    succeed(command, {"HOME": tmp_path / "unused", "LOCKSTEP_SECRET": file.read_text().strip()})
    assert (first.finish().status, second.finish().status) == (0, 0)
    assert "place 0 of 3" in first.output
    assert not (tmp_path / "unused").exists()


def test_launchers_that_start_at_once_in_a_new_home_make_one_secret(stack):
    command = [*elastic("6:7", NAME, free_port()), *PRINT_PLACE]
    for job in [stack.enter_context(Job(command)) for _ in range(6)]:
        assert job.finish().status == 0, job.output


def test_on_loopback_no_file_is_made(tmp_path):
    succeed([*elastic("1:2", "localhost", free_port()), "true"])
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("text", "mode", "variables", "message"),
    [
        ("x" * 32, 0o640, {}, "other users have access to"),
        ("\n", 0o600, {}, "must have 16 characters or more"),
        ("x" * 32, 0o600, {"LOCKSTEP_SECRET": "short"}, "the secret in LOCKSTEP_SECRET must have 16"),
        ("x" * 32, 0o600, {"HOME": ""}, "HOME is not set"),
        ("x" * 32, 0o600, {"HOME": "/dev/null"}, "cannot create the folder"),
    ],
)
def test_an_unfit_secret_is_refused_and_left_alone(tmp_path, text, mode, variables, message):
    file = tmp_path / "home/.config/lockstep/secret"
    file.parent.mkdir(parents=True)
    file.write_text(text)
    file.chmod(mode)
    job = run([*elastic("1:2", NAME, free_port()), "true"], variables)
    assert (job.status, len(job.output.splitlines()), file.read_text()) == (2, 1, text)
    assert message in job.output


def test_the_secret_does_not_travel_and_an_old_proof_is_worth_nothing(stack, tmp_path):
    port, forwarded = free_port(), free_port()
    program = ["sh", "-c", "echo has $LOCKSTEP_SECRET; exec sleep 600"]
    first = start(stack, [*elastic("2:3", NAME, port), *program], SECRET)
    forwarder = [sys.executable, "-c", FORWARDER, "127.0.0.1", forwarded, "127.0.0.1", port, tmp_path]
    start(stack, forwarder, until="forwarding")
    start(stack, [*elastic("2:3", NAME, forwarded), *program], SECRET, until=r"has \w{16}")
    of_ranks = first.wait_for(r"has (\w{16,})")[1]
    assert of_ranks != SECRET["LOCKSTEP_SECRET"]
    said = (tmp_path / "guest").read_text()
    for secret in (SECRET["LOCKSTEP_SECRET"], of_ranks):
        assert secret not in said + (tmp_path / "host").read_text()
    with socket.create_connection(("127.0.0.1", port), timeout=20) as again:
        again.sendall("".join(said.splitlines(keepends=True)[:2]).encode())
        assert again.makefile().readlines()[1:] == ["no\n"]


def test_a_fixed_job_uses_a_secret_if_it_is_given_one(stack):
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    first = stack.enter_context(Job([*launch(1, *flags), *OVER_GLOO], SECRET))
    second = [*launch(2, *flags, "--node-rank", 1), *OVER_GLOO]
    for variables in ({}, OTHER_SECRET):
        assert "has another secret" in run(second, variables).output
    succeed(second, SECRET)
    assert first.finish().status == 0
    assert "on 3 ranks, over gloo" in first.output


def test_a_rank_without_the_secret_takes_no_ranks_place(stack):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    first = stack.enter_context(Job(OVER_GLOO, job | SECRET | {"RANK": 0}))
    for variables, has in [({}, "none"), (OTHER_SECRET, "another")]:
        stranger = run(OVER_GLOO, job | variables | {"RANK": 1})
        assert stranger.status == 1
        assert f"rank 0 has a secret, and rank 1 has {has}" in stranger.output
    succeed(OVER_GLOO, job | SECRET | {"RANK": 1})
    assert first.finish().status == 0


def test_under_mpirun_rank_zeros_secret_is_enough():
    script = f'[ "$OMPI_COMM_WORLD_RANK" != 0 ] || export LOCKSTEP_SECRET={"x" * 16}; exec "$@" --backend gloo'
    assert "on 2 ranks, over gloo" in succeed([*MPIRUN, "-np", 2, "sh", "-c", script, "sh", *OVER_GLOO]).output


def test_a_name_for_loopback_opens_no_other_interface(stack):
    job = start(stack, [*elastic("2:3", NAME, free_port()), "true"])
    assert listening_addresses(job.processes()) == ["0100007F"]
    assert "no other machine can join" in job.output


def test_a_job_on_two_hosts_listens_only_at_their_addresses(stack, hosts):
    command = [*elastic("2:3", ADDRESSES[0], 29400), "scenario", "--case", "loop"]
    first = start(stack, [*hosts[0], *command])
    stack.enter_context(Job([*hosts[1], *command]))
    first.wait_for("looping")
    for host, address in zip(hosts, ADDRESSES, strict=False):
        sockets = succeed([*host, "ss", "--listening", "--tcp", "--numeric", "--no-header"]).output
        assert {line.split()[3].rsplit(":", 1)[0] for line in sockets.splitlines()} == {address}


@pytest.mark.parametrize("nodes", ["2:3", 2])
def test_a_node_can_be_told_that_it_is_the_endpoint(stack, hosts, tmp_path, nodes):
    def node(is_host):
        flags = ["--rdzv-backend", "c10d", "--rdzv-conf", f"is_host={is_host}"]
        return [*elastic(nodes, ADDRESSES[1], 29400, *flags), *OVER_GLOO]

    first = stack.enter_context(Job([*hosts[0], *node(1)]))
    wait_until(lambda: ":29400" in succeed([*hosts[0], "ss", "-ltn"]).output, lambda: first.output, 20)
    forwarder = [sys.executable, "-c", FORWARDER, ADDRESSES[1], 29400, ADDRESSES[0], 29400, tmp_path]
    start(stack, [*hosts[1], *forwarder], until="forwarding")
    succeed([*hosts[1], *node(0)])
    assert first.finish().status == 0
    assert "on 2 ranks on 2 nodes" in first.output


@pytest.mark.parametrize(
    ("flags", "program", "objection"),
    [
        ([], ["true"], "runs another program"),
        (["--rdzv-id", "one"], ["true"], "runs another program"),
        ([], ["sh", "-c", "echo second"], "has other arguments"),
    ],
)
def test_a_second_job_at_an_endpoint_is_refused(stack, tmp_path, flags, program, objection):
    launcher = elastic("1:2", "localhost", free_port(), *flags)
    first = start(stack, [*launcher, "sh", "-c", "echo first; exec sleep 600"], until="first", cwd=tmp_path)
    second = run([*launcher, *program], timeout=20)
    assert second.status == 2
    assert re.search(
        f"the job of 'sh' that process {first.process.pid} .* '{tmp_path}', which {objection}", second.output
    )


def test_members_and_spares_say_what_they_joined_and_a_spare_does_not_succeed(stack, tmp_path):
    program = ["sh", "-c", 'echo running; until [ -e "$0" ]; do sleep 0.05; done', tmp_path / "done"]
    command = [*elastic("1:2", "localhost", free_port(), "--last-call", 60), *program]
    first = start(stack, command)
    member = start(stack, command, until="running")
    spare = start(stack, [*command, "--resume"], until="waits as a spare")
    (tmp_path / "done").touch()
    assert [job.finish().status for job in (first, member, spare)] == [0, 0, 1]
    for job in (member, spare):
        assert f"joining the job of 'sh' that process {first.process.pid} " in job.output
    assert "nothing was trained here" in spare.output


def test_connections_that_are_no_launchers_do_not_disturb_a_job(stack):
    port = free_port()
    command = [*elastic("2:3", "localhost", port), *PRINT_PLACE]
    first = start(stack, command)
    for said in (b"", b"GET / HTTP/1.1\r\n\r\n", b"hello 1 0:\n", b"lockstep-challenge \n\n", b"\xff" * 100_000):
        stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(said)
    assert "place 1 of 2" in succeed(command).output
    assert first.finish().status == 0
