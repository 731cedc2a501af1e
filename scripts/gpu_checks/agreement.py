"""An exported model's steps on the GPU, against those of eager PyTorch."""

import copy
import statistics

import torch

from .machine import Machine, require
from .subjects import Subject
from .tensor_files import Tensors, load_tensors

RATE = 0.002

# Eager's own noise is how far it moves when its first weights are off by about a rounding of that precision.
ROUNDING = {"fp32": 2.0**-22, "bf16": 2.0**-9}
LEAST_NOISE = {"fp32": 1e-4, "bf16": 5e-3}
TIMES_THE_NOISE = 4

# Of the losses, as a part of their values.
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 1e-2}


def exports(name: str, machine: Machine) -> str:
    subject = Subject(name, machine)
    subject.export(check=True)
    return f"{subject.archive.stat().st_size / 1e6:.1f} MB"


def _changes(before: Tensors, after: Tensors) -> Tensors:
    """Of each weight and buffer, and the losses as they are."""
    return {"losses": after["losses"].cpu()} | {name: after[name].cpu().double() - it for name, it in before.items()}


def _train_eagerly(subject: Subject, precision: str, jitter: float = 0) -> Tensors:
    network = copy.deepcopy(subject.network)
    for parameter in network.parameters():
        parameter.detach().mul_(torch.empty_like(parameter).uniform_(1 - jitter, 1 + jitter))
    before = copy.deepcopy(network.state_dict())
    optimizer = torch.optim.SGD(network.to(subject.machine.device).parameters(), RATE, momentum=0.9)
    losses = []
    for step, batch in enumerate(subject.batches()):
        torch.manual_seed(step)
        optimizer.zero_grad()
        losses.append(subject.loss(network, batch, precision))
        losses[-1].backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    return _changes(before, {**network.state_dict(), "losses": torch.stack(losses).detach()})


def _train_in_lockstep(subject: Subject, precision: str, *flags: str) -> Tensors:
    out = subject.machine.scratch / "trained.safetensors"
    subject.run_in_lockstep("train-exported", out, "--lr", RATE, "--precision", precision, "--cuda-tf32", "off", *flags)
    return _changes(subject.network.state_dict(), load_tensors(out))


def _rms(tensor: torch.Tensor) -> float:
    return float(tensor.square().mean().sqrt())


def _tolerances(expected: Tensors, jittered: Tensors, precision: str) -> dict[str, float]:
    """For the root mean square of each tensor's error. A tensor whose gradient is 0 is judged beside the others."""
    sizes = {name: _rms(change) for name, change in expected.items() if name != "losses"}
    noises = {name: _rms(jittered[name] - expected[name]) for name in sizes}
    usual = max(statistics.median(noises[name] / size for name, size in sizes.items() if size), LEAST_NOISE[precision])
    print(f"In {precision}, eager's own noise is taken as {usual:.1e} of a tensor's change")
    require(TIMES_THE_NOISE * usual < 1, f"eager's own noise of {usual:.1e} in {precision} would hide any error")
    least_size = statistics.median(sizes.values()) / 20
    return {
        name: TIMES_THE_NOISE * max(noises[name], usual * max(size, least_size)) for name, size in sizes.items()
    } | {"losses": LOSS_TOLERANCE[precision] * _rms(expected["losses"])}


def trains_as_in_python(name: str, machine: Machine) -> str:
    torch.backends.cudnn.allow_tf32 = False
    subject = Subject(name, machine)
    wrong, results = [], {}
    for precision, rounding in ROUNDING.items():
        expected = _train_eagerly(subject, precision)
        tolerances = _tolerances(expected, _train_eagerly(subject, precision, rounding), precision)
        for title, flags in {precision: [], f"{precision} recomputed": ["--recompute"]}.items():
            actual = results[title] = _train_in_lockstep(subject, precision, *flags)
            errors = torch.tensor([_rms(actual[key] - expected[key]) / most for key, most in tolerances.items()])
            worst = list(tolerances)[int(errors.argmax())]
            machine.say(f"{title}: the largest error is {errors.max():.2f} of its tolerance, in {worst}")
            if not errors.max() <= 1:
                wrong.append(title)
    require(not wrong, f"it differs from eager PyTorch in {', '.join(wrong)}")
    require(not results["bf16"]["losses"].equal(results["fp32"]["losses"]), "bfloat16 was computed in float32")
    return "two steps agree with eager PyTorch's"
