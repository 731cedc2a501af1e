"""Runs the caller's model, and leaves it as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def in_mode(model: torch.nn.Module, mode: str) -> Iterator[None]:
    """A model that is already training may have parts in evaluation mode on purpose, so those stay."""
    modes = [(module, module.training) for module in model.modules()]
    # A Hugging Face model would return its cache, which is no tensor and serves only generation.
    configs = [module.config for module in model.modules() if hasattr(getattr(module, "config", None), "use_cache")]
    caches: list[tuple[Any, bool]] = [(config, getattr(config, "use_cache", False)) for config in configs]
    try:
        if mode == "eval" or not model.training:
            model.train(mode == "train")
        for config, _ in caches:
            config.use_cache = False
        yield
    finally:
        for module, training in modes:
            module.training = training
        for config, use_cache in caches:
            config.use_cache = use_cache


@contextlib.contextmanager
def keeping_state(model: torch.nn.Module) -> Iterator[None]:
    """Restores the buffers, the tensors that are plain attributes, and the random generators."""
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in [*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()]
        if isinstance(buffer, torch.Tensor)
    ]
    try:
        with torch.random.fork_rng({weight.device for weight in model.parameters() if weight.is_cuda}):
            yield
    finally:
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
