"""Runs the caller's model, and leaves it as it was."""

import contextlib
import operator
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from .widening import narrow_weights

Holder = dict[Any, Any] | list[Any] | set[Any] | deque[Any]

# By its dotted name, each number's holder, key and value.
Numbers = dict[str, tuple[Any, Any, int | float]]

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MEMBERS = ("_modules", "_parameters")  # Where a module keeps what its users know as attributes.


def _entries(holder: Holder) -> list[Any]:
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


class Attributes:
    """What the model's modules refer to, through containers and through objects of the model's own packages.

    Other objects, such as a logger, are not the model's to put back.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self.others: list[object] = []
        self._holders: list[tuple[str, Holder, list[Any]]] = []
        packages = {_package_of(module) for module in model.modules()} - {"torch"}
        seen = set()
        waiting: deque[tuple[str, Any]] = deque([("", model)])
        while waiting:
            path, value = waiting.popleft()
            if value is None or isinstance(value, int | float | str) or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, torch.Tensor):
                self.tensors[id(value)] = value
                waiting += [(path, vars(value))] if type(value) in _PLAIN_TENSORS else []
            elif isinstance(value, dict):
                self._holders.append((path, value, _entries(value)))
                waiting += [(path if key in _MEMBERS else f"{path}{key}.", each) for key, each in value.items()]
            elif isinstance(value, list | set | deque | tuple):
                if not isinstance(value, tuple):
                    self._holders.append((path, value, _entries(value)))
                waiting += [(f"{path}{place}.", each) for place, each in enumerate(value)]
            elif isinstance(value, torch.nn.Module | SimpleNamespace) or _package_of(value) in packages:
                waiting.append((path, getattr(value, "__dict__", None)))
            else:
                self.others.append(value)

    def numbers(self) -> Numbers:
        return {
            f"{path}{key}": (holder, key, value)
            for path, holder, _ in self._holders
            if isinstance(holder, dict | list)
            for key, value in (holder.items() if isinstance(holder, dict) else enumerate(holder))
            if isinstance(value, int | float)
        }

    def changed(self) -> list[str]:
        """The dotted names of what has been assigned since, and of the collections that have other elements."""
        names = []
        for path, holder, entries in self._changed_holders():
            if isinstance(holder, dict):
                earlier = dict(_pairs(entries))
                names += [f"{path}{key}" for key, each in holder.items() if earlier.get(key, self) is not each]
            else:
                names.append(path.rstrip("."))
        return names

    def restore(self) -> None:
        for _, holder, entries in self._changed_holders():
            holder.clear()
            if isinstance(holder, dict):
                holder.update(dict(_pairs(entries)))
            elif isinstance(holder, set):
                holder.update(entries)
            else:
                holder.extend(entries)

    def _changed_holders(self) -> Iterator[tuple[str, Holder, list[Any]]]:
        for path, holder, entries in self._holders:
            now = _entries(holder)
            if len(now) != len(entries) or not all(map(operator.is_, now, entries)):
                yield path, holder, entries


def _pairs(entries: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(entries[: len(entries) // 2], entries[len(entries) // 2 :], strict=True)


def generator_state(generator: Any) -> Any:
    """Of one of Python's, NumPy's or PyTorch's generators."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state() if hasattr(generator, "get_state") else generator.bit_generator.state


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def python_generator_types() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    return (random.Random, numpy.RandomState, numpy.Generator) if numpy else (random.Random,)


def default_generators(model: torch.nn.Module) -> list[torch.Generator]:
    """`torch.manual_seed` would also seed the GPUs that the model is not on."""
    gpus = {weight.get_device() for weight in model.parameters() if weight.is_cuda}
    return [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]


@dataclass
class _KeptTensor:
    tensor: torch.Tensor
    memory: torch.Tensor
    values: torch.Tensor | None  # None if nothing writes to it.
    requires_grad: bool

    def restore(self) -> None:
        if not self.tensor.is_set_to(self.memory):
            self.tensor.data = self.memory
        if self.values is not None and not torch.equal(self.memory, self.values):
            self.memory.copy_(self.values)
        if self.tensor.requires_grad != self.requires_grad:
            self.tensor.requires_grad_(self.requires_grad)


def _can_be_kept(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in _PLAIN_TENSORS and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_inference())


class Snapshot:
    """The model's attributes, the values of its tensors, and the random generators.

    It shares the copies of an `earlier` one where the values are still the same, so that it costs no more memory.
    """

    def __init__(self, model: torch.nn.Module, earlier: "Snapshot | None" = None) -> None:
        self.attributes = Attributes(model)
        self.tensors: dict[int, _KeptTensor] = {}
        read_only = set(map(id, narrow_weights(model)))
        for key, tensor in self.attributes.tensors.items():
            if key in read_only:
                self.tensors[key] = _KeptTensor(tensor, tensor.data, None, tensor.requires_grad)
            elif _can_be_kept(tensor):
                known = earlier.tensors[key].values if earlier and key in earlier.tensors else None
                is_same = known is not None and known.dtype == tensor.dtype and torch.equal(known, tensor)
                values = known if is_same else tensor.detach().clone()
                self.tensors[key] = _KeptTensor(tensor, tensor.data, values, tensor.requires_grad)

        kinds = (torch.Generator, *python_generator_types())
        generators: list[Any] = [*default_generators(model), random.random.__self__]  # type: ignore[attr-defined]
        generators += [sys.modules["numpy.random"]] if "numpy.random" in sys.modules else []
        generators += [each for each in self.attributes.others if type(each) in kinds]
        self._generators = [(generator, generator_state(generator)) for generator in generators]

    def restore(self) -> None:
        self.attributes.restore()
        for kept in self.tensors.values():
            kept.restore()
        for generator, state in self._generators:
            _set_generator_state(generator, state)


@contextlib.contextmanager
def keeping_state(model: torch.nn.Module, earlier: Snapshot | None = None) -> Iterator[Snapshot]:
    snapshot = Snapshot(model, earlier)
    # A backward pass that the caller has yet to run would take the restored weights for changed ones.
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(
        tuple(kept.tensor for kept in snapshot.tensors.values())
    ):
        try:
            yield snapshot
        finally:
            snapshot.restore()
