"""Finds by trial whether a language model can be trained on packed or padded samples, and exports it so."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import lockstep_export

from .errors import JobError

# A packed row holds several samples, so it may be much longer than any one of them.
_LONGEST_PACKED = 1 << 17


class Layout(NamedTuple):
    keeps_samples_apart: bool  # By their positions, within one row.
    is_packed: bool  # Otherwise samples are padded on the right.


def export(model: Any, source: str, max_length: int, path: Path) -> Layout:
    with lockstep_export.in_float32(model), _as_for_short_samples(model):
        first, other, last = _tokens(model, [5, 5, 7])
        alone = _check_causal(model, source, last, other)
        positions = torch.cat([torch.arange(len(first)), torch.arange(len(last))]).repeat(2, 1)
        ids = torch.stack([torch.cat([first, last]), torch.cat([other, last])])
        keeps_apart = _keeps_apart(model, ids, positions[:1], alone)
        example = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100)}
        # Attention that is written out, as Gemma 2's is, would cost the square of a whole packed row.
        if keeps_apart and model.config.get_text_config()._attn_implementation == "sdpa":
            with contextlib.suppress(lockstep_export.ExportError):  # It may still do with padded samples.
                packed = example | {"position_ids": positions}
                lockstep_export.export(model, packed, path, dynamic=[1], longest=max(max_length, _LONGEST_PACKED))
                return Layout(keeps_apart, is_packed=True)
        try:
            lockstep_export.export(model, example, path, dynamic=[1], longest=max_length)
        except lockstep_export.ExportError as error:
            raise JobError(f"the model {source!r} cannot be exported, so Lockstep cannot train it: {error}") from error
        return Layout(keeps_apart, is_packed=False)


def most_tokens(config: Any) -> int | None:
    """That a sample can have."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this length it turns all the samples of a batch differently.
        return int(rope["original_max_position_embeddings"])
    if config.model_type == "gpt_neo":  # Its graph takes a part of its table of masks, and never the whole.
        return int(config.max_position_embeddings - 1)
    return positions_of(config)


def positions_of(config: Any) -> int | None:
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    return positions if positions > 0 else None


def layers_that_run(model: Any) -> list[torch.nn.Module]:
    """For text, which leaves out a vision tower, and layers whose weights the model reads itself."""
    layers: dict[torch.nn.Module, None] = {}
    noting = torch.nn.modules.module.register_module_forward_pre_hook(lambda layer, _: layers.setdefault(layer))
    with noting, lockstep_export.in_float32(model):
        logits_of(model, *_tokens(model, [2]))
    return list(layers)


def logits_of(model: Any, tokens: torch.Tensor, **keywords: Any) -> torch.Tensor:
    """Of one row."""
    logits: torch.Tensor = _run(model, tokens, **keywords).logits[0]
    return logits


def distance(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """As a share of the reference's spread. Some models mask tokens with the lowest number there is."""
    is_used = reference > -1e30
    logits, reference = logits.where(is_used, 0), reference.where(is_used, 0)
    return float((logits - reference).norm() / (reference - reference.mean(-1, keepdim=True)).norm())


@torch.no_grad()
def _run(model: Any, tokens: torch.Tensor, **keywords: Any) -> Any:
    try:
        return model.eval()(input_ids=tokens[None], use_cache=False, **keywords)
    except Exception as error:
        raise JobError(f"the model fails on {len(tokens)} tokens, with {type(error).__name__}: {error}") from error


def _tokens(model: Any, lengths: list[int]) -> tuple[torch.Tensor, ...]:
    """From the middle of the vocabulary, since the special ones are at its ends."""
    size = model.config.get_text_config().vocab_size
    tokens = torch.randint(size // 4, size // 2 + 1, (sum(lengths),), generator=torch.Generator())
    return tokens.split_with_sizes(lengths)


def _check_causal(model: Any, source: str, sample: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
    """Returns the sample's logits."""
    output = _run(model, sample, labels=sample[None])
    logits: torch.Tensor = output.logits[0]
    if not logits.amax(-1).isfinite().all():
        raise JobError(f"the model {source!r} gives logits that are not finite. Its weights may be damaged")
    if distance(logits_of(model, torch.cat([sample, padding]))[: len(sample)], logits) > 2e-4:
        raise JobError(
            f"the model {source!r} lets a token see those after it, as an encoder does. Choose a causal language "
            "model, such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    if not torch.isclose(output.loss, torch.nn.functional.cross_entropy(logits[:-1], sample[1:]), rtol=1e-4):
        raise JobError(f"the loss of the model {source!r} is not the cross entropy of each next token. Choose another")
    return logits


def _keeps_apart(model: Any, rows: torch.Tensor, positions: torch.Tensor, alone: torch.Tensor) -> bool:
    """Two rows end with the same sample, whose logits must be as `alone`, whatever comes before it."""
    try:
        one, another = (logits_of(model, row, position_ids=positions)[-len(alone) :] for row in rows)
    except JobError:
        return False
    return distance(one, alone) < 1e-4 and distance(one, another) < 1e-5


@contextlib.contextmanager
def _as_for_short_samples(model: Any) -> Iterator[None]:
    """These rotations branch on a batch's longest sample, and up to `most_tokens` they take the plain path."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                stack.callback(setattr, module, "rope_type", module.rope_type)
                module.rope_type = "default"
        yield
