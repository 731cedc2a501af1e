"""Finds the special tokens that a model has rows for, but has never been trained on.

A base model often has such rows for its chat template, all nearly the same. No LoRA under a frozen output layer can
make one of them likelier than the others, so the model would never learn to end its turn.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

import lockstep_export

from .language_trials import logits_of

# Rows are twins if their distance is under this share of a usual row's distance from the mean.
_TWIN_DISTANCE = 0.25

# A token is told from its twins if its logit is higher by this anywhere in a sample. Tuned models have such twins too.
_CLEAR_MARGIN = 3.0

_SAMPLES, _ROWS_AT_ONCE, _CONTEXT = 1000, 4096, 128


def read_samples(folder: Path, count: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The first ones of a prepared split, each as its tokens and whether they are learnt."""
    starts = np.fromfile(folder / "starts.int64", np.int64, count + 1)
    tokens = torch.from_numpy(np.fromfile(folder / "tokens.int32", np.int32, starts[-1])).long()
    learnt = torch.from_numpy(np.fromfile(folder / "learnt.uint8", np.uint8, starts[-1])).bool()
    lengths = np.diff(starts).tolist()
    return list(zip(tokens.split_with_sizes(lengths), learnt.split_with_sizes(lengths), strict=True))


def tokens_to_train(model: Any, tokenizer: Any, split: Path) -> list[int]:
    """If the data teaches a token that the frozen model cannot single out, all special tokens of the data."""
    samples = read_samples(split, _SAMPLES)
    special = set(tokenizer.added_tokens_decoder)
    taught = special & {token for tokens, learnt in samples for token in tokens[learnt].tolist()}
    for token, twins in _twins_of(sorted(taught), model.get_output_embeddings().weight.detach()).items():
        tokens, place = next(
            (tokens, int(places[-1]))
            for tokens, learnt in samples
            if len(places := ((tokens == token) & learnt).nonzero())
        )
        with lockstep_export.in_float32(model):
            logits = logits_of(model, tokens[max(place - _CONTEXT, 0) : place + 1])
        rivals = logits[:, twins].amax(1) if twins.any() else logits.mean(1)
        if (logits[:, token] - rivals).max() < _CLEAR_MARGIN:
            return sorted(special & {token for tokens, _ in samples for token in tokens.tolist()})
    return []


def _twins_of(tokens: list[int], head: torch.Tensor) -> dict[int, torch.Tensor]:
    """Of those that have any. A row of zeros and one at the mean of all are never the likeliest either."""
    usual = head[:: max(len(head) // _ROWS_AT_ONCE, 1)].float()
    mean, rows = usual.mean(0), head[tokens].float()
    limit = _TWIN_DISTANCE * (usual - mean).norm(dim=1).median()
    is_twin = torch.cat([torch.cdist(rows, part.float()) for part in torch.split(head, _ROWS_AT_ONCE)], dim=1) < limit
    is_twin[range(len(tokens)), tokens] = False
    is_blank = torch.minimum(rows.norm(dim=1), (rows - mean).norm(dim=1)) < limit
    return {token: is_twin[at] for at, token in enumerate(tokens) if is_blank[at] or is_twin[at].any()}
