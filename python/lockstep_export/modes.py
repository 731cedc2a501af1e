"""Switches the model between train() and eval() as Python's trainers do."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from .errors import ExportError
from .explanations import explaining
from .model_state import Attributes, Snapshot
from .stand_ins import TraceableIdioms

Part = str | torch.nn.Module


def in_mode(training: bool) -> str:
    return f"in {'train' if training else 'eval'}() mode"


class Modes:
    def __init__(self, model: torch.nn.Module, keep_in_eval: Part | Sequence[Part]) -> None:
        self.model = model
        parts = [keep_in_eval] if isinstance(keep_in_eval, Part) else keep_in_eval
        self._kept = [self._find(part) for part in parts]

    def switch(self, training: bool) -> None:
        if training:
            self.model.train()
        for module in self._kept if training else [self.model]:
            module.eval()

    def _find(self, part: Part) -> torch.nn.Module:
        modules: dict[str, torch.nn.Module] = dict(self.model.named_modules(remove_duplicate=False))
        if isinstance(part, str) and part in modules:
            return modules[part]
        if isinstance(part, torch.nn.Module) and any(part is module for module in modules.values()):
            return part
        name = repr(part) if isinstance(part, str) else f"a {type(part).__name__}"
        raise ExportError(
            f"keep_in_eval has {name}, which is no part of the model. Give modules, or their names in "
            f"named_modules(), such as {[child for child, _ in self.model.named_children()][:8]}"
        )


@dataclass(frozen=True)
class EvalEffects:
    """What eval() does to tensors, as when it merges an adapter into a weight, or fills a cache."""

    computes: bool

    # The names of parameters and buffers.
    written: list[str]
    replaced: list[str]


def find_eval_effects(modes: Modes, start: Snapshot) -> EvalEffects:
    """It goes by the writes and not by the values, since merging a new adapter adds zero."""
    versions = {key: kept.tensor._version for key, kept in start.tensors.items()}
    before = named_state(modes.model)
    with explaining("the model's eval() cannot be traced"), TraceableIdioms(modes.model):
        modes.switch(training=False)
    written = {key for key, kept in start.tensors.items() if kept.tensor._version != versions[key]}
    after = named_state(modes.model)
    made = Attributes(modes.model).tensors.keys() - start.attributes.tensors.keys()
    start.restore()
    return EvalEffects(
        computes=bool(written or made),
        written=[name for name, tensor in before.items() if id(tensor) in written],
        replaced=[name for name, tensor in after.items() if before.get(name) is not tensor],
    )


def named_state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers(remove_duplicate=False))}


@contextlib.contextmanager
def as_in_training(model: torch.nn.Module) -> Iterator[None]:
    """Undoes the caller's no_grad and autocast, and turns off what serves only inference."""
    # A Hugging Face model would return its cache, which is no tensor and serves only generation.
    configs = [module.config for module in model.modules() if hasattr(getattr(module, "config", None), "use_cache")]
    with contextlib.ExitStack() as stack:
        for config in configs:
            stack.callback(setattr, config, "use_cache", getattr(config, "use_cache", False))
            setattr(config, "use_cache", False)  # noqa: B010
        # PyTorch's fast path for transformers is never exported, and gives zeros at padded positions.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        yield
