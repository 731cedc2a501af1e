"""Lockstep inside an MPI program, whose calls of MPI are counted through its profiling interface."""

import json
import re

import pytest

from jobs import MPIRUN, ON_NODES, run, succeed

FLOATS = 24 * 4096
BUCKETS = 3
GATE_BYTES = 300


def mpirun(ranks, *command):
    """Open MPI may print warnings about its TCP transport, which one machine does not need."""
    return [*MPIRUN, "--mca", "btl", "^tcp", "--bind-to", "none", "-np", ranks, *command]


def counts_on(nodes, case, level="multiple"):
    """What each rank passes to MPI in a step."""
    job = succeed(mpirun(len(nodes), ON_NODES, nodes, "mpi_host", case, level), {"OMP_NUM_THREADS": 1})
    counts = sorted((json.loads(line) for line in job.output.splitlines()), key=lambda count: count["rank"])
    assert len(counts) == len(nodes)
    return counts


@pytest.mark.parametrize(("case", "gathered"), [("sharded", 4 * FLOATS), ("replicated", 0)])
def test_the_gradients_go_through_mpis_reductions_and_a_step_has_two_more_gates_than_buckets(case, gathered):
    for count in counts_on("abcd", case):
        assert count["reduced_floats"] == FLOATS
        assert count["gathered_bytes"] == gathered
        assert count["sends"] == 2 * (BUCKETS + 2)  # Each gate is logarithmic in the 4 nodes.
        assert count["sent_bytes"] <= count["sends"] * GATE_BYTES


def test_rank_order_leaves_mpi_only_bytes_to_carry():
    for count in counts_on("abc", "rank-ordered"):
        assert count["reduced_floats"] == count["gathered_bytes"] == 0
        assert count["sent_bytes"] > 4 * FLOATS


@pytest.mark.parametrize("case", ["sharded", "replicated"])
def test_all_ranks_of_unequal_nodes_share_the_traffic(case):
    nodes = "abaab"
    counts = counts_on(nodes, case)
    for node in "ab":
        shares = [count["reduced_floats"] for count, letter in zip(counts, nodes, strict=True) if letter == node]
        assert sum(shares) == FLOATS
        assert min(shares) > FLOATS / 6


@pytest.mark.parametrize(
    ("case", "level", "uses_a_thread"),
    [
        ("overlapped", "plain", False),
        ("overlapped", "serialized", False),
        ("overlapped", "multiple", True),
        ("launched", "plain", False),
        ("launched", "serialized", True),
    ],
)
def test_only_a_thread_that_may_calls_mpi(case, level, uses_a_thread):
    for count in counts_on("ab", case, level):
        assert count["reduced_floats"] == FLOATS
        assert (count["on_other_threads"] > 0) == uses_a_thread


def test_some_ranks_make_worlds_one_after_another_and_keep_their_process():
    lines = succeed(mpirun(4, "mpi_host", "worlds", "plain")).output.splitlines()
    worlds = [
        f"{rank} is rank {2 - rank} of 3 ranks, over {backend}, sum 3, first 2"
        for rank in range(3)
        for backend in ("mpi", "gloo", "mpi")
    ]
    assert sorted(lines) == sorted(worlds + ["kept 5 77 1"] * 4)


def test_ranks_that_the_program_seeded_alike_get_their_own_dropout_masks():
    lines = sorted(succeed(mpirun(3, "mpi_host", "masks", "plain")).output.splitlines())
    first, second, third = (int(line.split()[-1]) for line in lines)
    assert (first, third) == (77, 78)
    assert second not in (77, 78)


def test_the_program_goes_on_after_a_job_has_failed():
    output = succeed(mpirun(3, "mpi_host", "failure", "plain"), timeout=30).output
    assert output.count("caught: rank 1 failed") == 2
    assert output.count("then 3") == 3


def test_a_world_may_outlast_mpi():
    assert succeed(mpirun(2, "mpi_host", "outlast", "plain")).output == "caught: this World's job has ended\n" * 2


def test_what_is_no_communicator_is_refused():
    early, null = succeed(mpirun(1, "mpi_host", "null", "plain")).output.splitlines()
    assert "between MPI_Init and MPI_Finalize" in early
    assert "MPI_COMM_NULL" in null


def test_a_rank_that_freezes_inside_mpis_collective_is_named_and_the_job_ends():
    job = run(mpirun(2, "mpi_host", "frozen", "plain"), timeout=30)
    assert job.status != 0
    assert job.errors[0].startswith("rank 1 stopped responding")


@pytest.mark.parametrize(("ranks", "solvers"), [(4, 2), (4, 1)])
def test_the_example_learns_its_solver(ranks, solvers):
    output = succeed(mpirun(ranks, "surrogate", "--solvers", solvers, "--leaps", 1500)).output
    assert f"On {ranks - solvers} ranks, over mpi" in output
    assert float(re.search(r"explains (\S+)", output)[1]) > 0.95
