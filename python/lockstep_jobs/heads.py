"""The last layer of a pretrained classifier."""

from collections.abc import Iterable, Sequence

import torch


def start_head(weights: Iterable[torch.Tensor], rows: Sequence[int] | None) -> None:
    """Puts a trained head's `rows` in the order of the job's classes. Without them, it starts the head anew."""
    with torch.no_grad():
        for weight in weights:
            if rows is not None:
                weight.copy_(weight[rows])
            elif weight.dim() > 1:
                weight.normal_(std=0.02)
            else:
                weight.zero_()
