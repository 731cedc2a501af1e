"""`lockstep train task=language-model`, with a LoRA on a small Llama and made-up chats of uneven length."""

import copy
import json

import torch

from .machine import Machine, require
from .networks import AdaptedLlama
from .prepared import IGNORED, prepare_language_job, without_python
from .tensor_files import Tensors, load_tensors

SAMPLES = 6
LONGEST = 800  # So long that a GPU attends to each packed sample by itself.
STEPS = 3
RATE = 0.3
VOCABULARY = 300

# Of the loss, and of how far training has moved each weight.
TOLERANCES = {"fp32": (1e-4, 1e-2), "bf16": (1e-2, 0.2)}


def _chat(length: int) -> torch.Tensor:
    tokens = torch.randint(VOCABULARY // 10, (length,))
    return torch.stack([tokens, tokens.masked_fill(torch.arange(length) < length // 3, IGNORED)])


def _arguments(chat: torch.Tensor) -> Tensors:
    return {"input_ids": chat[:1], "labels": chat[1:], "position_ids": torch.arange(chat.shape[1])[None]}


def _loss_one_by_one(network: torch.nn.Module, chats: list[torch.Tensor]) -> torch.Tensor:
    counts = torch.stack([chat[1, 1:].ne(IGNORED).sum() for chat in chats])
    return (torch.stack([network(**_arguments(chat)) for chat in chats]) * counts).sum() / counts.sum()


def _train_eagerly(network: torch.nn.Module, chats: list[torch.Tensor]) -> tuple[float, Tensors]:
    """The loss afterwards, and the weights. Each step takes all the chats."""
    network = copy.deepcopy(network)
    optimizer = torch.optim.SGD([each for each in network.parameters() if each.requires_grad], RATE, momentum=0.9)
    for _ in range(STEPS):
        optimizer.zero_grad()
        _loss_one_by_one(network, chats).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    return _loss_one_by_one(network, chats).item(), network.state_dict()


def language_job_follows_python(machine: Machine) -> str:
    import lockstep_export  # Its folder joins the path only once the arguments are read.

    torch.manual_seed(0)
    network = AdaptedLlama(2, 64, 2, VOCABULARY)
    chats = [_chat(int(length)) for length in torch.randint(6, LONGEST, (SAMPLES,))]
    archive = machine.scratch / "chats.pt2"
    example = {name: rows.repeat(2, 1) for name, rows in _arguments(chats[0]).items()}
    lockstep_export.export(network, example, archive, dynamic=[1], check=False)
    expected_loss, expected = _train_eagerly(network, chats)

    program = machine.programs / "simulated/lockstep-job" if machine.simulated else "lockstep"
    keys = [f"batch_size={SAMPLES}", f"max_steps={STEPS}", "optimizer=sgd", f"lr={RATE}", "weight_decay=0"]
    keys += ["schedule=constant", "warmup=0"]
    for precision, (loss_tolerance, tolerance) in TOLERANCES.items():
        out = machine.scratch / f"chats-{precision}"
        job = prepare_language_job(out, network, archive, chats)
        machine.environment |= without_python(out)
        ranks = machine.gpus if precision == "bf16" else max(machine.gpus, 2)
        machine.run(*machine.launcher(ranks), program, "train", *job, *keys, f"precision={precision}")

        summary = json.loads((out / "summary.json").read_text())
        require(summary["device"] != "cpu", "it trained on the CPU")
        loss = summary["validation_loss"]
        require(abs(loss / expected_loss - 1) <= loss_tolerance, f"its loss is {loss}, and Python's {expected_loss}")
        actual = load_tensors(out / "model/model.safetensors")
        for name, start in network.state_dict().items():
            error, way = ((it.float() - expected[name].float()).norm() for it in (actual[name], start))
            require(error <= tolerance * way, f"in {precision}, {name} has moved by {way:.3g} and is {error:.3g} off")
        machine.say(f"{precision}: the loss is {loss:.6f}, and Python's {expected_loss:.6f}")
    return "packed chats train as they do one by one in Python"
