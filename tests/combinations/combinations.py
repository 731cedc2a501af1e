"""Trains seeded draws of models and features, and compares each with eager PyTorch. `./run combinations` runs it.

A draw holds if it ends with one process's weights and loss, or if a feature is refused by name before the first step.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import lockstep_export
from draws import Draw, JobDraw
from gpu_checks.prepared import prepare_language_job
from jobs import Job, run, wait_until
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
JOB_REFUSALS = {
    "exact mode computes each piece of a batch by itself": lambda draw: (
        draw.piece_size and draw.batch_norm == "synchronized"
    ),
    "To hold fewer, lower 'exact'": lambda draw: draw.micro_batch_size < draw.piece_size,
    "batch norms need a rank's whole share": lambda draw: draw.micro_batch_size and draw.batch_norm == "synchronized",
}


def export_for_packing(case, path):
    ids = case.fields["input_ids"][:2]
    positions = torch.arange(ids.shape[1]).remainder(7).repeat(2, 1)
    example = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
    with lockstep_export.in_float32(case.model):
        lockstep_export.export(case.model, example, path, dynamic=[1], longest=int(case.lengths.sum()))


def files_for(draw, folder):
    """The exported model and its samples, which are made once."""
    name = f"{draw.architecture.__name__}-{draw.variant}"
    model, data = folder / f"{name}.pt2", folder / f"{name}.safetensors"
    if not model.exists():
        fields = draw.case.fields
        if draw.case.lengths is None:
            lockstep_export.export(draw.case.model, inputs_of({key: each[:4] for key, each in fields.items()}), model)
        else:
            fields = {"input_ids": fields["input_ids"], "labels": fields["labels"], "lengths": draw.case.lengths}
            export_for_packing(draw.case, model)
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
        results = load_file(Path(out, "results.safetensors"))
        assert_follows_eager(draw, load_file(Path(out, "model.safetensors")) | {"the loss": results["loss"]})
        if draw.on_gpu and draw.never_waits:
            assert results["host_waits"].diff().eq(0).all(), f"the host has waited for the GPU: {results['host_waits']}"
    return None


def run_until_saved(command, variables, out):
    """Kills all of the job's processes once it has a checkpoint, unless it ends before."""
    with Job(command, variables) as job:
        wait_until(
            lambda: job.process.poll() is not None or any(out.glob("checkpoints/checkpoint-*")), "a checkpoint", 300
        )
        return job


def task_for(case, model, out):
    """The keys that say what to train, whose files it puts beside or into `out`."""
    if case.lengths is not None:
        rows = torch.stack([case.fields["input_ids"], case.fields["labels"]], 1)
        samples = [row[:, :length] for row, length in zip(rows, case.lengths, strict=True)]
        return prepare_language_job(out, case.model, model, samples)
    arrays = {"targets" if key == "labels" else key: each.contiguous().clone() for key, each in case.fields.items()}
    files = {part: out.with_name(f"{part}.safetensors") for part in ("data", "validation")}
    for file in files.values():
        save_file(arrays, file)
    return ["task=supervised", f"model={model}", f"out={out}", *(f"{part}={file}" for part, file in files.items())]


def try_job_draw(draw, folder):
    """As `try_draw`."""
    model, _ = files_for(draw, folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        out = Path(scratch, "out")
        *killed, (command, variables) = draw.jobs(task_for(draw.case, model, out), out)
        for earlier in killed:
            job = run_until_saved(*earlier, out)
        if not killed or job.status <= 0:
            resumes = bool(killed) and not (out / "summary.json").exists()
            job = run(command, variables, timeout=300)
        if job.status != 0:
            refusal = next(
                (words for words, applies in JOB_REFUSALS.items() if words in job.output and applies(draw)), None
            )
            assert refusal, job.output
            assert "Training for" not in job.output, f"it was refused only in training: {job.output}"
            return refusal
        assert ("Resuming from" in job.output) == resumes, job.output
        summary = json.loads((out / "summary.json").read_text())
        assert summary["steps"] == draw.step_count
        found = load_file(out / "model/model.safetensors") | {"the loss": torch.tensor(summary["validation_loss"])}
        assert_follows_eager(dataclasses.replace(draw, step_count=summary["best_step"]), found)
    return None


def main():
    parser = argparse.ArgumentParser(prog="./run combinations", description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=60)
    parser.add_argument("--jobs", action="store_true", help="draw the keys of `lockstep train` instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first draw, to try one again")
    parser.add_argument("--keep", type=Path, help="a folder in which the exported models stay for the next run")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("count must be 1 or more")
    kind, try_one = (JobDraw, try_job_draw) if arguments.jobs else (Draw, try_draw)
    refusals, failures = Counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(arguments.first, arguments.first + arguments.count):
            draw = kind.numbered(arguments.seed, number)
            try:
                refusal = try_one(draw, folder)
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
