"""The timeline's verdict on real ranks, and the example's profile."""

import csv
import json
from collections import defaultdict

import pytest

from idx_files import write_subset
from jobs import launch, on, run, succeed


@pytest.mark.alone
@pytest.mark.parametrize("transport", ["gloo", "shared-memory"])
@pytest.mark.parametrize(
    ("case", "verdict", "bottleneck"),
    [
        ("slow-rank", "The others wait for rank 1, which spends longer on compute.", "compute"),
        ("slow-loader", "The largest share is data", "data"),
        ("slow-one-loader", "The others wait for rank 2, which spends longer on data.", "data"),
    ],
)
def test_the_verdict_names_what_was_slowed(transport, case, verdict, bottleneck):
    output = succeed(on(transport, 3, "gpu_scenario", "--case", case)).output
    assert output.count(verdict) == 1, output
    assert f"bottleneck: {bottleneck}" in output


@pytest.fixture
def train(tmp_path):
    data = write_subset(tmp_path / "data", train=96, test=10)
    return [*launch(2), "train_images", "--data", data, "--out", tmp_path, "--batch-size", 32]


def test_the_example_writes_a_trace_and_a_profile(train, tmp_path):
    output = succeed([*train, "--profile", "--no-shared-memory"]).output
    assert output.count("Where the time of 6 iterations went") == output.count("Dataflow") == 1

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == ["rank 0", "rank 1"]
    for rank in range(2):
        spans = defaultdict(list)
        for event in events:
            if event["ph"] == "X" and event["pid"] == rank and event["args"]["iteration"] == 2:
                spans[event["name"].split(" for ")[-1]].append((event["ts"], event["ts"] + event["dur"]))
        order = ["fetch", "forward", "gradient bucket 0", "update", "StopOnNan"]
        times = [time for name in order for time in spans[name][0]]
        assert times == sorted(times)
        for inner, outer in [("gradient bucket 0", "backward"), ("backward", "step")]:
            assert spans[outer][0][0] <= spans[inner][0][0] <= spans[inner][0][1] <= spans[outer][0][1]

    rows = list(csv.DictReader((tmp_path / "profile.csv").read_text().splitlines()))
    assert [(row["epoch"], row["iteration"]) for row in rows] == [(str(1 + i // 3), str(1 + i)) for i in range(6)]
    assert [float(row["evaluate (EpochCompleted)"]) > 0 for row in rows] == [False, False, True] * 2


def test_the_example_fails_when_it_diverges_and_keeps_its_good_checkpoints(train, tmp_path):
    job = run([*train, "--model", "mlp", "--optimizer", "sgd", "--lr", 1e30, "--checkpoint-every", 1])
    assert job.status == 1
    assert job.output.count("the output of iteration 2 holds NaN or infinity") == 1
    assert [path.name[-11:] for path in tmp_path.glob("checkpoints/checkpoint-*")] == ["iteration-1"]
    assert not (tmp_path / "model.safetensors").exists()
