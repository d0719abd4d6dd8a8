"""Histograms with edges, in one dim or several."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla._rules.registry import checked, kernel, rule


def _are_points(x: Tensor, count: int) -> bool:
    return x.dim() >= 2 and x.size(-1) == count and x.dtype in (torch.float32, torch.float64)


def _edges_of(line: Tensor, count: int, given: Sequence[float] | None) -> Tensor:
    if given is not None and not (len(given) == 2 and -math.inf < given[0] <= given[1] < math.inf):
        raise ValueError(f"histogram: {given} is no finite range")
    if count < 1:
        raise ValueError(f"histogram: {count} bins are too few")
    if given is None and line.numel() > 0:
        message = "histogram: the range of the input is not finite"
        low, high = checked(line, line.isfinite(), message).double().aminmax()
    else:
        low, high = (line.new_full((), each, dtype=torch.float64) for each in given or (0, 1))
    margin = 0.5 * (low == high)
    shares = torch.arange(count + 1, device=line.device, dtype=torch.float64) / count
    return torch.lerp(low - margin, high + margin, shares).to(line.dtype)


def _all_edges(x: Tensor, counts: Sequence[int], ranges: Sequence[float] | None) -> list[Tensor]:
    lines = x.flatten(0, -2).unbind(1)
    pairs = [ranges and ranges[2 * i : 2 * i + 2] for i in range(len(counts))]
    return [_edges_of(*each) for each in zip(lines, counts, pairs, strict=True)]


@kernel("_histogramdd_bin_edges")
def edges_by_counts(
    x: Tensor, counts: Sequence[int], *, range: Sequence[float] | None = None, **_: object
) -> list[Tensor]:
    if not _are_points(x, len(counts)) or (range and len(range) != 2 * len(counts)):
        raise RuntimeError(
            f"histogramdd: {x.dtype} points of shape {list(x.shape)} do not fit the bins {counts} "
            f"and the range {range}"
        )
    return _all_edges(x, counts, range)


@rule("_histogramdd_from_bin_tensors")
def count_between(
    x: Tensor, edges: Sequence[Tensor], *, weight: Tensor | None, density: bool
) -> Tensor | None:
    weights = x.new_ones(x.shape[:-1]) if weight is None else weight
    fit = all(each.dim() == 1 and len(each) > 1 and each.dtype == x.dtype for each in edges)
    if not (fit and _are_points(x, len(edges))):
        return None
    if (weights.shape, weights.dtype) != (x.shape[:-1], x.dtype):
        return None
    bins, volumes = torch.zeros_like(weights, dtype=torch.int64), x.new_ones(())
    for line, own in zip(x.unbind(-1), edges, strict=True):
        # The last bin includes its upper edge.
        bins = bins * (len(own) - 1) + torch.searchsorted(own[1:-1], line.contiguous(), right=True)
        weights = torch.where((line >= own[0]) & (line <= own[-1]), weights, 0)
        volumes = volumes[..., None] * own.diff()
    counts = x.new_zeros(volumes.numel()).index_add_(0, bins.flatten(), weights.flatten())
    counts = counts.view(volumes.shape)
    return counts / counts.sum() / volumes if density else counts


@rule("_histogramdd_from_bin_cts")
def count_in_equal_bins(
    x: Tensor, counts: Sequence[int], *, range: Sequence[float] | None, **options: Any
) -> Tensor | None:
    found: Tensor | None = count_between(x, edges_by_counts(x, counts, range=range), **options)
    return found


@rule("histogram.bins_tensor")
def histogram(
    x: Tensor, edges: Tensor, *, weight: Tensor | None, density: bool
) -> list[Tensor] | None:
    if weight is not None and weight.shape != x.shape:
        return None
    weights = weight if weight is None else weight.flatten()
    counts = count_between(x.reshape(-1, 1), [edges], weight=weights, density=density)
    return None if counts is None else [counts, edges.contiguous()]


@rule("histogram.bin_ct")
def histogram_of_equal_bins(
    x: Tensor, count: int, *, range: Sequence[float] | None, **options: Any
) -> list[Tensor] | None:
    found: list[Tensor] | None = histogram(x, _edges_of(x, count, range), **options)
    return found
