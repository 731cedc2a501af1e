"""The time of a training step on GPUs, beside the Python peers. `./run gpu-check` runs it. See docs/gpu.md."""

import argparse
import itertools
import os
import statistics
from collections.abc import Callable

from contest import ALLOCATOR, OURS, PEER, Contender, Score, check_losses, progress, take_turns
from findings import markdown, ratios, spread

# The steps of a turn.
WORKLOADS = {"mlp": 200, "cnn": 150, "gpt": 50, "distilgpt2": 10}
PRECISIONS = ["fp32", "bf16"]
TURNS = 3

# A pack's libraries are for its own programs.
PEER_LIBRARIES = os.environ.get("PEER_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH", ""))
TUNED = ["env", f"LD_LIBRARY_PATH={PEER_LIBRARIES}", *PEER, "--tuned", "--plain-loop"]
COMMANDS = {
    "Lockstep": OURS,
    "Python, tuned": TUNED,
    "Python, no DDP": [*TUNED, "--no-ddp"],
    "Python, graph": [*TUNED, "--no-ddp", "--cuda-graph"],
    "Python, compiled": [*TUNED, "--compiled"],
}

Row = tuple[str, str]


def start_once(rows: list[Row], names: list[str], gpus: int) -> dict[Row, dict[str, Score]]:
    """All are alive together, and must fit in the GPU's memory."""
    launchers = [["lockstep", "launch", "-n", str(gpus)]]
    contenders = {}
    for (model, precision), name in itertools.product(rows, names):
        flags = ["--device", "cuda", "--model", model, "--precision", precision, "--steps", str(WORKLOADS[model])]
        contenders[(model, precision), name] = Contender(
            f"{name} on {model} in {precision}", [*COMMANDS[name], *flags], ALLOCATOR, launchers, gpus
        )
    scores = take_turns(list(contenders.values()), TURNS)
    return {row: {name: scores[contenders[row, name].name] for name in names} for row in rows}


def main() -> None:
    usual = [name for name, words in COMMANDS.items() if "--compiled" not in words]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--contenders", nargs="+", choices=COMMANDS, default=usual)
    parser.add_argument("--starts", type=int, default=3, help="how often each contender is started")
    arguments = parser.parse_args()
    gpus = arguments.gpus
    rows = list(itertools.product(arguments.models, arguments.precisions))
    names = [name for name in arguments.contenders if gpus == 1 or "--no-ddp" not in COMMANDS[name]]

    starts = []
    for number in range(arguments.starts):
        progress(f"Start {number + 1} of {arguments.starts}")
        start: dict[Row, dict[str, Score]] = {}
        for model in arguments.models:
            start |= start_once([row for row in rows if row[0] == model], names, gpus)
        starts.append(start)

    def times(row: Row, name: str) -> list[float]:
        return [1000 * time for start in starts for time in start[row][name].of()]

    def print_table(title: str, columns: list[str], cell: Callable[[Row, str], str]) -> None:
        body = [[f"`{row[0]}`, {row[1]}", *(cell(row, name) for name in columns)] for row in rows]
        print(markdown([[title, *columns], *body]), end="\n\n", flush=True)

    print_table("µs per step", names, lambda row, name: spread(times(row, name)))
    if "Python, tuned" in names:
        print_table(
            "Speed over tuned Python's",
            [name for name in names if name != "Python, tuned"],
            lambda row, name: spread(ratios(times(row, "Python, tuned"), times(row, name))),
        )
    print_table(
        "Test loss",
        names,
        lambda row, name: f"{statistics.median(start[row][name].end['test_loss'] for start in starts):.3f}",
    )
    for start, row in itertools.product(starts, rows):
        check_losses(start[row])


if __name__ == "__main__":
    main()
