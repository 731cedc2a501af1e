"""Recomputation of distilgpt2's blocks at a context of 1,024: the memory that it saves, and the time that it takes."""

import json
import subprocess
import sys
import tempfile

import torch

import lockstep_export
import real_models
from contest import describe_machine
from findings import Target, markdown, number, ratios, spread


def main() -> None:
    table = [["Without, then with", "MiB kept by the blocks", "And by the loss", "ms per step"]]
    targets = []
    with tempfile.TemporaryDirectory(prefix="lockstep-bench-") as folder:
        example = {"input_ids": torch.zeros(2, 1024, dtype=torch.long)}
        lockstep_export.export(real_models.full_size("distilgpt2"), example, f"{folder}/model.pt2", check=False)
        for name, flags in {"C++": [], "Exported, with dropout": ["--exported", f"{folder}/model.pt2"]}.items():
            job = subprocess.run(["bench_recompute", *flags, *sys.argv[1:]], check=True, stdout=subprocess.PIPE)
            found = json.loads(job.stdout)
            if not found["same_bits"]:
                sys.exit(f"{name}: recomputation has changed the weights' bits")
            for which, title in enumerate([name, ""]):
                memory = [number(found[figure][which]) for figure in ("blocks", "with_loss")]
                table.append([title, *memory, spread(found["ms"][which])])
            targets += [
                Target(f"{name}: the blocks' activations", [found["blocks"][1] / found["blocks"][0]], most=1 / 3),
                Target(f"{name}: time", ratios(found["ms"][1], found["ms"][0]), most=1.4),
            ]
    print(markdown(table), end="\n\n")
    print(markdown([["Ratio", "Median (range)", "Target", ""], *(target.row() for target in targets)]))
    print(f"\nThe weights have the same bits. On {describe_machine()}")


if __name__ == "__main__":
    main()
