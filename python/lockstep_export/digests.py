"""A few numbers that stand for a tensor, so that a comparison need not hold each gradient and logit twice."""

import math
from dataclasses import dataclass, replace

import torch

_WIDTH = 1021  # A prime, so that a tensor's rows do not line up.
_HUGE = 1e30  # Past this a value is a mask, such as finfo(dtype).min, which depends on the type.


@dataclass(frozen=True)
class Digest:
    """A random projection, under which the distance of two tensors stays about the same."""

    shape: tuple[int, ...]
    not_finite: int
    values: torch.Tensor

    def __sub__(self, other: "Digest") -> "Digest":
        return replace(self, values=self.values - other.values) if self.shape == other.shape else self

    def size(self) -> float:
        """The root mean square of the tensor's elements."""
        return float(self.values.norm()) / math.sqrt(max(math.prod(self.shape), 1))

    def distance(self, other: "Digest | None") -> float:
        is_alike = other is not None and (self.shape, self.not_finite) == (other.shape, other.not_finite)
        return (self - other).size() if other and is_alike else math.inf


def digest(tensor: torch.Tensor) -> Digest:
    dense = tensor.detach().to_dense()
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten()
    flat = flat.float() if flat.element_size() <= 4 else flat.double()
    not_finite = 0
    if len(flat) and not all(bound.abs() < _HUGE for bound in flat.aminmax()):
        is_finite = flat.abs() < _HUGE
        not_finite, flat = len(flat) - int(is_finite.sum()), flat.where(is_finite, 0)
    rows = len(flat) // _WIDTH
    signs = torch.randint(2, (rows,), generator=torch.Generator().manual_seed(0)).to(flat) * 2 - 1
    folded = signs @ flat[: rows * _WIDTH].view(rows, _WIDTH) if rows else flat[:0]
    return Digest(tuple(tensor.shape), not_finite, torch.cat([folded, flat[rows * _WIDTH :]]).cpu().double())
