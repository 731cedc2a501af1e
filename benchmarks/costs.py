"""What a job costs beside its steps: the start, memory and checkpoints, and how the costs grow."""

import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from contest import ALLOCATOR, BUILD, OURS, PEER, RANKS, Contender, Job, Report, hold_contest, in_turns, started
from findings import Findings, Target, ratios, spread


def comparison(title: str, figures: dict[str, list[float]], target: Target) -> Findings:
    return Findings([[title, ""], *([name, spread(values)] for name, values in figures.items())], [target], figures)


def start(rounds: int) -> Findings:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(RANKS), "--no-python"]
    on_loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    contenders = [
        Contender("lockstep launch", OURS),
        Contender("torchrun", [*PEER, "--tuned"], ALLOCATOR, [[*torchrun, *on_loopback]]),
    ]
    seconds: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for contender in in_turns(contenders, rounds):
        began = time.monotonic()
        with started(contender, "--model", "mlp", "--warm-up", 1, "--turns", 0, "--no-test") as job:
            job.report()
            seconds[contender.name].append(time.monotonic() - began)
            job.finish()
    speed = ratios(seconds["torchrun"], seconds["lockstep launch"])
    target = Target("Start to the first step: speed over `torchrun`'s", speed, least=4)
    return comparison("Seconds to the end of the first `mlp` step", seconds, target)


def peak_mebibytes(job: Job) -> float:
    """Until the job's next report."""
    peak = 0.0
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(job.report)
        while not report.done():
            peak = max(peak, job.mebibytes())
            time.sleep(0.02)
        report.result()
    return peak


def memory(rounds: int) -> Findings:
    # The allocator settings trade memory for speed, so here the peer does better without them.
    contenders = [Contender("Lockstep", OURS), Contender("Python, tuned", [*PEER, "--tuned", "--plain-loop"])]
    peaks: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for contender in in_turns(contenders, (rounds + 1) // 2):
        with started(contender, "--model", "distilgpt2", "--batch-size", 8, "--warm-up", 3, "--no-test") as job:
            peaks[contender.name].append(peak_mebibytes(job))
    share = ratios(peaks["Lockstep"], peaks["Python, tuned"])
    target = Target("`distilgpt2`: peak memory over DistributedDataParallel's", share, most=0.75)
    return comparison("Peak MiB of `distilgpt2`", peaks, target)


def checkpoint(rounds: int) -> Findings:
    # The system's temporary folder may be in memory.
    with tempfile.TemporaryDirectory(prefix="checkpoints-", dir=BUILD) as top:
        ours, theirs = Path(top, "lockstep"), Path(top, "python")
        theirs.mkdir()

        def settle(job: Job) -> Report:
            """Waits for the writer, and removes the files, so that no disk traffic reaches the next turn."""
            began = time.monotonic()
            while job.name == "Lockstep" and not list(ours.glob("checkpoint-*")) and time.monotonic() < began + 300:
                time.sleep(0.01)
            waited = time.monotonic() - began
            time.sleep(0.5)
            for folder in ours.glob("checkpoint-*"):
                shutil.rmtree(folder)
            for file in theirs.iterdir():
                file.unlink()
            return {"ms_in_background": waited * 1000}

        contenders = [
            Contender("Lockstep", [*OURS, "--checkpoints", str(ours)]),
            Contender("Python", [*PEER, "--tuned", "--plain-loop", "--checkpoints", str(theirs)], ALLOCATOR),
        ]
        flags = ["--model", "distilgpt2", "--batch-size", 2, "--warm-up", 1, "--steps", 1, "--no-test"]
        scores = hold_contest(contenders, rounds, *flags, settle=settle)
    stall, save = (scores[name].of("ms_between_steps") for name in ("Lockstep", "Python"))
    figures = {
        "Lockstep: training stands still": stall,
        "Lockstep: a thread then writes and syncs": scores["Lockstep"].of("ms_in_background"),
        "`torch.save`, which does not sync": save,
    }
    target = Target("`distilgpt2`: stall of a checkpoint over `torch.save`'s", ratios(stall, save), most=1 / 3)
    return comparison("ms for a checkpoint of `distilgpt2`", figures, target)


def growth(rounds: int) -> Findings:
    """A turn of the usual job is an epoch of random images."""
    samples, steps, width, wide = 6400, 50, 512, 2220  # The wide model has ten times the parameters.
    usual = {"--samples": samples, "--steps": steps, "--width": width}
    changes = {
        "Usual": {},
        "Iterations": {"--steps": 10 * steps},
        "Samples": {"--samples": 10 * samples, "--steps": 10 * steps},
        "Parameters": {"--width": wide},
    }
    settings = {name: usual | change for name, change in changes.items()}
    contenders = [
        Contender(name, [*OURS, *(str(word) for flag in flags.items() for word in flag)])
        for name, flags in settings.items()
    ]
    scores = hold_contest(contenders, rounds, "--no-test", settle=lambda job: {"mebibytes": job.mebibytes()})
    findings = Findings([["Ten times the", "ms for a turn", "MiB"]])
    times = {name: [step * settings[name]["--steps"] for step in score.of()] for name, score in scores.items()}
    for name, score in scores.items():
        findings.table.append([name, spread(times[name]), spread(score.of("mebibytes"))])
        findings.figures |= {f"{name}, ms": times[name], f"{name}, MiB": score.of("mebibytes")}
        if name == "Usual":
            continue
        more_memory = ratios(score.of("mebibytes"), scores["Usual"].of("mebibytes"))
        title = f"Ten times the {name.lower()}"
        findings.targets.append(Target(f"{title}: memory", more_memory, most=1.02 if name == "Iterations" else 10))
        if name != "Iterations":
            findings.targets.append(Target(f"{title}: time", ratios(times[name], times["Usual"]), most=10))
    return findings
