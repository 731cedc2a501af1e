"""Trains seeded draws of models and features, and compares each with eager PyTorch. `./run combinations` runs it.

A draw holds if it ends with one process's weights and loss, or if a feature is refused by name before the first step.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from safetensors.torch import load_file, save_file

import lockstep_export
from draws import Draw
from jobs import run
from real_models import inputs_of
from reference import assert_follows_eager

# What cannot work, by words of its error, and the draws of which that is true. Any other error is a failure.
REFUSALS = {
    "exact mode does not go with synchronised batch norms": lambda draw: (
        draw.piece_size and draw.batch_norm == "synchronized"
    ),
    "an optimizer of torch::optim needs whole gradients": lambda draw: (
        draw.optimizer == "torch" and any(it.sharding != "optimizer" for it in draw.layouts)
    ),
}


def files_for(draw, folder):
    """The exported model and its samples, which are made once."""
    name = f"{draw.architecture.__name__}-{draw.variant}"
    model, data = folder / f"{name}.pt2", folder / f"{name}.safetensors"
    if not model.exists():
        fields = draw.case.fields
        lockstep_export.export(draw.case.model, inputs_of({key: each[:4] for key, each in fields.items()}), model)
        save_file({key: each.contiguous().clone() for key, each in fields.items()}, data)
    return model, data


def try_draw(draw, folder):
    """Returns the words of its refusal, or nothing if it trained as eager PyTorch does. Raises if it did neither."""
    with tempfile.TemporaryDirectory(dir=folder) as out:
        for place, (command, variables) in enumerate(draw.jobs(*files_for(draw, folder), out)):
            job = run(command, variables | {"UCX_MEM_EVENTS": "no"}, timeout=300)
            if job.status != 0:
                said = job.errors[0] if job.errors else ""
                refusal = next((words for words, applies in REFUSALS.items() if words in said and applies(draw)), None)
                assert refusal, said or job.output
                assert "Stepped" not in job.output, f"it was refused only after a step: {said}"
                return refusal
            assert ("Resuming from" in job.output) == (place > 0), job.output
        loss = load_file(Path(out, "results.safetensors"))["loss"]
        assert_follows_eager(draw, load_file(Path(out, "model.safetensors")) | {"the loss": loss})
    return None


def main():
    parser = argparse.ArgumentParser(prog="./run combinations", description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first draw, to try one again")
    parser.add_argument("--keep", type=Path, help="a folder in which the exported models stay for the next run")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("count must be 1 or more")
    refusals, failures = Counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(arguments.first, arguments.first + arguments.count):
            draw = Draw.numbered(arguments.seed, number)
            try:
                refusal = try_draw(draw, folder)
                refusals.update([refusal] if refusal else [])
                print(f"{number:>4} {'refused' if refusal else 'matched'} {draw}", flush=True)
            except (AssertionError, lockstep_export.ExportError) as reason:
                failures += 1
                print(f"{number:>4} FAILED  {draw}: {reason}", flush=True)
    print(f"{arguments.count - refusals.total() - failures} matched, {refusals.total()} refused, {failures} failed")
    for words, count in refusals.most_common():
        print(f"{count:>4} refused with: {words}")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
