"""Folders and tars of pictures, and the commands of the task image-classification."""

import csv
import io
import itertools
import json
import subprocess
import tarfile

import numpy as np
from PIL import Image

import jobs
from readers import scene

_seeds = itertools.count()


def new_picture(kind="PNG", height=20, width=24, tint=(0, 0, 0)):
    """A file's bytes. No two are the same."""
    file = io.BytesIO()
    Image.fromarray(scene(height, width, seed=next(_seeds)) // 2 + np.array(tint, np.uint8)).save(file, kind)
    return file.getvalue()


def write_tree(root, entries):
    """`entries` gives each folder its number of pictures, and each file its bytes."""
    for name, contents in entries.items():
        if isinstance(contents, int):
            (root / name).mkdir(parents=True, exist_ok=True)
            write_tree(root / name, {f"{number}.png": new_picture() for number in range(contents)})
        else:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(contents)
    return root


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))
    return path


def command(verb, out, **keys):
    keys = {"task": "image-classification", "out": out, "ranks": 1} | keys
    return ["lockstep", verb, *(f"{key}={value}" for key, value in keys.items())]


def prepare(out, **keys):
    """The facts, with the names of each split's pictures."""
    jobs.succeed(command("prepare", out, **keys))
    facts = json.loads((out / "prepared/prepared.json").read_text())["facts"]
    for split in ("train", "validation"):
        rows = (out / f"prepared/{split}.pictures").read_bytes().split(b"\n")[1:-1]
        facts[split] = [row.split(b" ", 4)[4].split(b"\0")[0].decode(errors="replace") for row in rows]
    return facts | {"notes": "\n".join(facts["notes"])}


def refusal(words):
    job = jobs.run(words)
    assert job.status != 0, job.output
    assert "Traceback" not in job.output, job.output
    return job.output


def train(out, **keys):
    """The summary."""
    jobs.succeed(command("train", out, **keys))
    return json.loads((out / "summary.json").read_text())


def output_of(*words):
    done = subprocess.run(["lockstep", *words], capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def predict(out, *sources):
    return list(csv.DictReader(io.StringIO(output_of("predict", out, *sources))))


def evaluate(out, data):
    return json.loads(output_of("evaluate", out, data))
