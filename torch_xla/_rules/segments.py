"""`segment_reduce` and its gradient."""

import math

import torch
from torch import Tensor

from torch_xla._rules.registry import checked, rule, widened


class _Segments:
    """What lies before the first segment or after the last goes to two more, which are dropped."""

    def __init__(self, x: Tensor, offsets: Tensor, axis: int) -> None:
        self.axis, self.count = range(x.dim())[axis], offsets.size(-1) - 1
        if self.axis != offsets.dim() - 1 or offsets.is_floating_point():
            raise ValueError
        places = torch.arange(x.size(axis), device=x.device).expand(x.shape[: self.axis + 1])
        trailing = (*[slice(None)] * offsets.dim(), *[None] * (x.dim() - offsets.dim()))
        found = torch.searchsorted(offsets.long(), places, right=True)
        self.numbers, self.sizes = found[trailing].expand(x.shape), offsets.diff()[trailing]

    def reduce(self, x: Tensor, how: str, initial: float) -> Tensor:
        shape = [*x.shape[: self.axis], self.count + 2, *x.shape[self.axis + 1 :]]
        totals = x.new_full(shape, initial).scatter_reduce(self.axis, self.numbers, x, how)
        return totals.narrow(self.axis, 1, self.count)

    def spread(self, totals: Tensor) -> Tensor:
        """Each element gets its segment's, or 0."""
        padding = [0, 0] * (totals.dim() - 1 - self.axis) + [1, 1]
        return torch.nn.functional.pad(totals, padding).gather(self.axis, self.numbers)


def _offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))


@rule("segment_reduce")
def segment_reduce(
    x: Tensor,
    how: str,
    *,
    lengths: Tensor | None,
    indices: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> Tensor | None:
    if offsets is None and lengths is not None:
        offsets = _offsets_of(lengths)
        is_valid = (lengths >= 0).all() & (offsets[..., -1] == x.size(axis)).all()
        message = "segment_reduce: the lengths must be at least 0, and sum to the size of the axis"
        offsets = offsets if unsafe else checked(offsets, is_valid, message)
    if offsets is None or indices is not None or not x.is_floating_point():
        return None
    segments = _Segments(x, offsets, axis)
    neutral = {"max": -math.inf, "min": math.inf, "prod": 1, "sum": 0, "mean": 0}[how]
    combine = {"max": "amax", "min": "amin", "mean": "sum"}.get(how, how)
    totals = segments.reduce(widened(x), combine, neutral if initial is None else initial)
    if how == "mean":
        totals = totals / (segments.sizes if initial is None else segments.sizes.clamp(min=1))
    return totals.to(x.dtype).contiguous()


@rule("_segment_reduce_backward")
def segment_reduce_backward(
    grad: Tensor,
    output: Tensor,
    x: Tensor,
    how: str,
    *,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    initial: float | None,
) -> Tensor | None:
    if offsets is None and lengths is not None:
        offsets = _offsets_of(lengths)
    if offsets is None:
        return None
    segments, slopes = _Segments(x, offsets, axis), widened(grad)

    def others_where(condition: Tensor) -> Tensor:
        return segments.spread(segments.reduce(condition.int(), "sum", 0)) - condition.int()

    slopes = segments.spread(slopes / segments.sizes.clamp(min=1) if how == "mean" else slopes)
    if how in ("max", "min"):
        is_chosen = (x == segments.spread(output)) | x.isnan()
        slopes = torch.where(is_chosen, slopes / (others_where(is_chosen) + 1), 0)
    if how == "prod":
        factors = torch.where(x == 0, 1, widened(x))
        rest = segments.spread(segments.reduce(factors, "prod", 1 if initial is None else initial))
        slopes = torch.where(others_where(x == 0) > 0, 0, slopes * rest / factors)
    return slopes.to(x.dtype).contiguous()
