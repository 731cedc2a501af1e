"""Models from Python: their steps beside DistributedDataParallel's, and on one rank beside eager PyTorch's."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from contest import ALLOCATOR, HUGE_PAGES, OURS, PEER, STARTS, Contender, hold_contest, widest_vectors
from findings import Findings, Target, number, ratios, spread
from steps import PLAIN_OPERATORS, findings_of, speed_target

# The global batch size, the pixels or tokens along a sample, and the steps of a turn.
WORKLOADS = {
    "resnet18": (32, 128, 2),
    "vit": (16, 128, 1),
    "distilbert": (16, 64, 1),
    "distilgpt2": (4, 128, 1),
    "llama": (4, 128, 1),
}
ON_TWO_RANKS = ("resnet18", "distilbert", "distilgpt2")

# The least speed over the fastest peer's, without AVX-512 and with it.
TARGETS = {"resnet18": (1.8, 1.3), "photos": (2, 1.5), "distilbert": (1.25, 1.25), "distilgpt2": (1.4, 1.4)}

OUR_CONTENDERS = [Contender("Lockstep", OURS), Contender("Lockstep, LibTorch's operators", OURS, PLAIN_OPERATORS)]


def allocator_for(name: str) -> dict[str, str]:
    return ALLOCATOR if name in ("resnet18", "vit") else ALLOCATOR | HUGE_PAGES


@contextlib.contextmanager
def prepared(name: str) -> Iterator[list[object]]:
    """The flags for a model that has been exported, and four batches to go round."""
    from safetensors.torch import save_file

    import lockstep_export
    import real_models

    batch_size, size, steps = WORKLOADS[name]
    samples = real_models.random_samples(
        name, 4 * batch_size, size, tokens=30_000, classes=2, padded=name == "distilbert"
    )
    example = {key: tensor[:2] for key, tensor in real_models.inputs_of(samples).items()}
    with tempfile.TemporaryDirectory(prefix="lockstep-bench-") as folder:
        lockstep_export.export(real_models.full_size(name), example, f"{folder}/{name}.pt2", check=False)
        save_file(samples, f"{folder}/{name}.safetensors")
        yield ["--exported", f"{folder}/{name}.pt2", "--batch-size", batch_size, "--warm-up", 2, "--steps", steps]


def beside_peers(name: str, peers: list[Contender], rounds: int, *flags: object) -> Findings:
    scores = hold_contest([*OUR_CONTENDERS, *peers], rounds, *flags, starts=STARTS)
    least = TARGETS[name][widest_vectors() == "avx512f"]
    return findings_of(f"`{name}`", scores, [speed_target(f"`{name}`", scores, least)])


def on_two_ranks(name: str, rounds: int) -> Findings:
    peers = [
        Contender("Python, tuned", [*PEER, "--tuned"], allocator_for(name)),
        Contender("Python, compiled", [*PEER, "--tuned", "--compiled"], allocator_for(name)),
    ]
    with prepared(name) as flags:
        return beside_peers(name, peers, rounds, *flags)


def on_photos(rounds: int) -> Findings:
    """Turns are long, since a worker fetches two batches ahead while its job is paused."""
    from photos import write_photos

    tuned = [os.environ["LOCKSTEP_PYTHON"], *PEER[1:], "--tuned"]
    peers = [
        Contender("Python, tuned", tuned, ALLOCATOR),
        Contender("Python, tuned, with a worker", [*tuned, "--workers", "1"], ALLOCATOR),
    ]
    with prepared("resnet18") as flags, tempfile.TemporaryDirectory(prefix="lockstep-bench-") as folder:
        write_photos(Path(folder), 256)
        flags[flags.index("--steps") + 1] = 4
        return beside_peers("photos", peers, rounds, *flags, "--photos", folder)


def beside_eager(rounds: int) -> Findings:
    alone = [["lockstep", "launch", "-n", "1"]]
    findings = Findings(
        [
            [
                "One rank, LibTorch's operators",
                "ms per step",
                "Python's",
                "Peak MiB",
                "Python's",
                "Above idle",
                "Python's",
            ]
        ]
    )
    for name in WORKLOADS:
        contenders = [
            Contender("Lockstep", OURS, PLAIN_OPERATORS, alone, ranks=1),
            Contender("Python", [*PEER, "--tuned", "--no-ddp", "--plain-loop"], allocator_for(name), alone, ranks=1),
        ]
        with prepared(name) as flags:
            ours, theirs = hold_contest(contenders, rounds, *flags).values()
        peaks = [score.end["peak_mebibytes"] for score in (ours, theirs)]
        added = [score.end["peak_mebibytes"] - score.end["idle_mebibytes"] for score in (ours, theirs)]
        findings.table.append([f"`{name}`", spread(ours.of()), spread(theirs.of()), *map(number, peaks + added)])
        findings.figures |= {name: ours.of(), f"{name} in Python": theirs.of()}
        findings.targets += [
            Target(f"`{name}`: time over eager Python's", ratios(ours.of(), theirs.of()), most=1),
            Target(f"`{name}`: memory over eager Python's", [peaks[0] / peaks[1]], most=1),
            Target(f"`{name}`: memory above idle over eager Python's", [added[0] / added[1]], most=1),
        ]
    return findings
