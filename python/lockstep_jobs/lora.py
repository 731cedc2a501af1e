"""Gives a model its LoRA, through peft."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from .errors import JobError
from .language_trials import layers_that_run
from .saved_models import SavedModel

_USUAL_RANK = 16


def has_lora(job: Mapping[str, Any]) -> bool:
    return any(key.startswith("lora.") for key in job)


def new_lora(model: Any, job: Mapping[str, Any], tokens: Sequence[int]) -> tuple[Any, dict[str, Any]]:
    """The adapted model, and the defaults of the job's lora keys. The rows of `tokens` are trained too."""
    names = {module: name for name, module in model.named_modules()}
    ends = [names[each] for each in (model.get_input_embeddings(), model.get_output_embeddings())]
    layers = [names[each] for each in layers_that_run(model) if isinstance(each, torch.nn.Linear | Conv1D)]
    # peft refuses the last projection of a Mamba block, whose weight a fused kernel may read.
    layers = [name for name in layers if name not in ends and not _ends_mamba_block(model, name)]
    rank = job.get("lora.r", _USUAL_RANK)
    defaults = {"lora.r": _USUAL_RANK, "lora.alpha": 2 * rank, "lora.dropout": 0.0, "lora.targets": _listed(layers)}
    keys = defaults | dict(job)

    targets = _split(keys["lora.targets"].replace("all-linear", defaults["lora.targets"]))
    known = layers if tokens else layers + ends
    for target in targets or [""]:
        if not _matching([target], known):
            raise JobError(
                f"lora.targets has {target!r}, which is no layer of the model that a LoRA can adapt. Those are "
                f"{_listed(known)}" + (". Its experts are fused, and stay frozen" if has_fused_experts(model) else "")
            )
    chosen = _matching(targets, known)
    # With short names, peft would also take layers that never run, and experts that once had such names.
    if has_fused_experts(model) or set(_matching(targets, names.values())) != set(chosen):
        targets = chosen

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if (alpha := keys["lora.alpha"]) == int(alpha) else alpha,
        lora_dropout=keys["lora.dropout"],
        target_modules=targets,
        fan_in_fan_out=isinstance(model.get_submodule(chosen[0]), Conv1D),
        trainable_token_indices={name: list(tokens) for name in ends} if tokens else None,
    )
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        raise JobError(f"peft cannot adapt the model {job['model']!r}: {error}") from error
    adapted.active_peft_config.target_modules = sorted(targets)  # It has shortened them.
    return adapted, defaults


def continued_lora(model: Any, job: Mapping[str, Any], saved: SavedModel) -> tuple[Any, dict[str, Any]]:
    """The same for a job whose `model` is an adapter, which goes on training."""
    config = saved.adapter
    targets = [config.target_modules] if isinstance(config.target_modules, str) else sorted(config.target_modules or ())
    defaults = {
        "lora.r": config.r,
        "lora.alpha": config.lora_alpha,
        "lora.dropout": config.lora_dropout,
        "lora.targets": _listed(targets),
    }
    keys = defaults | dict(job)
    differing = [key for key in ("lora.r", "lora.alpha") if keys[key] != defaults[key]]
    if _split(_listed(_split(keys["lora.targets"]))) != _split(defaults["lora.targets"]):
        differing.append("lora.targets")
    if key := next(iter(differing), None):
        raise JobError(
            f"{key} is {keys[key]}, but the model {saved.source!r} is an adapter with {defaults[key]}. Give that, or "
            "start a new adapter on a model that was made with merge=true"
        )
    config.lora_dropout = keys["lora.dropout"]
    return saved.with_adapter(model, is_trainable=True), defaults


def names_in_adapter(adapted: Any) -> dict[str, str]:
    """For each parameter of the model within that peft saves, its name in peft's file."""
    own = {weight.data_ptr(): name for name, weight in adapted.get_base_model().named_parameters()}
    saved = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if strangers := [name for name, weight in saved.items() if weight.data_ptr() not in own]:
        raise JobError(f"the adapter has {strangers[0]!r}, which is no parameter. Merge it with peft, and train that")
    return {own[weight.data_ptr()]: name for name, weight in saved.items()}


def has_fused_experts(model: Any) -> bool:
    return any(weight.dim() == 3 and "expert" in name for name, weight in model.named_parameters())


def _ends_mamba_block(model: Any, name: str) -> bool:
    owner, _, own = name.rpartition(".")
    return own == "out_proj" and hasattr(model.get_submodule(owner), "conv1d")


def _matching(targets: Sequence[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(tuple(f".{target}" for target in targets))]


def _split(text: str) -> list[str]:
    return sorted({word.strip() for word in text.split(",")} - {""})


def _listed(names: Iterable[str]) -> str:
    return ",".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
