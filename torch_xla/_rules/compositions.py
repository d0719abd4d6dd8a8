"""Rules for ops that PyTorch has no usable decomposition for."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla._rules import library
from torch_xla._rules.registry import checked, kernel, op_named, rule, widened


def _suits_search_kernel(x: Tensor) -> bool:
    """The library has none for booleans and most unsigned integers."""
    has_kernel = library.suits_batches() and x.dtype.is_signed and not x.is_complex()
    return has_kernel and x.numel() > 0


def _select(name: str, x: Tensor, *options: Any) -> list[Tensor] | None:
    """By the library, which need not sort."""
    if not _suits_search_kernel(x):
        return None
    return library.call(name, library.outputs_of(name, (x, *options), {}), x.contiguous(), *options)


def _pick_in_order(x: Tensor, dim: int, keepdim: bool, place: Tensor | int) -> list[Tensor]:
    """The element that is at `place` once `dim` is sorted, and where it came from."""
    ordered = torch.atleast_1d(x).sort(dim=dim, stable=True)
    if isinstance(place, int):
        picked = [each.narrow(dim, place, 1) for each in ordered]
    else:
        picked = [each.gather(dim, place) for each in ordered]
    return [(each if keepdim and x.dim() else each.squeeze(dim)).contiguous() for each in picked]


@rule("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> list[Tensor] | None:
    if not 1 <= k <= torch.atleast_1d(x).size(dim) or x.dtype == torch.bool:
        return None
    return _select("kthvalue", x, k, dim, keepdim) or _pick_in_order(x, dim, keepdim, k - 1)


def _median(x: Tensor, dim: int, keepdim: bool, skips_nan: bool) -> list[Tensor] | None:
    if x.numel() == 0 or x.dtype == torch.bool:
        return None
    if found := _select("nanmedian.dim" if skips_nan else "median.dim", x, dim, keepdim):
        return found
    is_nan = torch.atleast_1d(x).isnan()
    numbers = (~is_nan).sum(dim, keepdim=True)
    place = (numbers - 1).clamp(min=0) // 2
    if not skips_nan:
        place = torch.where(numbers < is_nan.shape[dim], numbers, place)  # NaN sorts last.
    return _pick_in_order(x, dim, keepdim, place)


def _median_of_all(x: Tensor, skips_nan: bool) -> Tensor | None:
    found = _median(x.flatten(), 0, False, skips_nan)
    return found[0] if found else None


rule("median.dim")(lambda x, dim, keepdim: _median(x, dim, keepdim, False))
rule("nanmedian.dim")(lambda x, dim, keepdim: _median(x, dim, keepdim, True))
rule("median")(lambda x: _median_of_all(x, False))
rule("nanmedian")(lambda x: _median_of_all(x, True))


@rule("mode")
def mode(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The last of the first longest run, once sorted."""
    ordered = torch.atleast_1d(x).sort(dim=dim).values.movedim(dim, -1)
    places = torch.arange(ordered.shape[-1], device=x.device)
    starts = torch.where(ordered != ordered.roll(1, -1), places, 0).cummax(-1).values
    place = (places - starts).argmax(-1, keepdim=True).movedim(-1, dim)
    return _pick_in_order(x, dim, keepdim, place)


@rule("searchsorted.Tensor")
def searchsorted(
    edges: Tensor,
    x: Tensor,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor | None:
    """Bisects for all elements at once, one bit of the answer at a time."""
    fits = edges.dim() == 1 or (x.dim() == edges.dim() > 0 and x.shape[:-1] == edges.shape[:-1])
    if not fits or side not in (None, "right", "left") or (right and side == "left"):
        return None
    if sorter is not None:
        if sorter.shape != edges.shape or sorter.dtype != torch.int64:
            return None
        edges = edges.gather(-1, sorter)
    dtype, right = torch.int32 if out_int32 else torch.int64, right or side == "right"
    if _suits_search_kernel(edges) and _suits_search_kernel(x):
        found = edges.new_empty(x.shape, dtype=dtype)
        options = {"out_int32": out_int32, "right": right}
        operands = edges.contiguous(), x.contiguous()
        return library.call("searchsorted.Tensor", [found], *operands, **options)[0]
    keys = x.flatten() if edges.dim() == 1 else x
    size, found = edges.shape[-1], torch.zeros(keys.shape, dtype=torch.int64, device=edges.device)
    for bit in reversed(range(size.bit_length())):
        further = found + (1 << bit)
        edge = edges.gather(-1, further.clamp(max=size) - 1)
        stops = edge > keys if right else edge >= keys
        found = torch.where(stops | (further > size), found, further)
    return found.view(x.shape).to(dtype)


@rule("bucketize.Tensor")
def bucketize(x: Tensor, edges: Tensor, **options: Any) -> Tensor | None:
    return searchsorted(edges, x, **options) if edges.dim() == 1 else None


@rule("searchsorted.Scalar")
def searchsorted_number(edges: Tensor, number: float, **options: Any) -> Tensor | None:
    key = edges.new_full((), number, dtype=torch.result_type(edges, number))
    found: Tensor | None = searchsorted(edges, key, **options)
    return found


@rule("repeat_interleave.Tensor")
def repeat_interleave(counts: Tensor, *, output_size: int | None) -> Tensor | None:
    if output_size is None or counts.dim() != 1 or counts.dtype not in (torch.int32, torch.int64):
        return None
    ends = counts.cumsum(0)
    places = torch.arange(output_size, device=counts.device)
    is_valid = (ends[-1] == output_size) & (counts >= 0).all()
    found = torch.searchsorted(ends, places, right=True).to(counts.dtype)
    return checked(found, is_valid, "repeat_interleave: the counts must sum to output_size")


@rule("masked_scatter_")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor | None:
    if mask.dtype != torch.bool or source.dtype != x.dtype or source.numel() == 0:
        return None
    chosen = mask.expand(x.shape).flatten()
    # An index past the end of the source is an error, as it is in eager.
    taken = source.flatten().index_select(0, (chosen.cumsum(0) - 1).clamp(min=0))
    return torch.where(chosen, taken, x.flatten()).view(x.shape)


@rule("masked_scatter_backward")
def masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    chosen = mask.expand(grad.shape).flatten()
    count = math.prod(sizes)
    # What the mask leaves out goes to one more element, which is dropped.
    places = torch.where(chosen, chosen.cumsum(0) - 1, count)
    return grad.new_zeros(count + 1).index_copy_(0, places, grad.flatten())[:count].view(sizes)


@rule("nonzero_static")
def nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor | None:
    if x.dim() == 0 or x.numel() == 0:
        return x.new_full((size, x.dim()), fill_value, dtype=torch.int64)
    wanted = torch.arange(size, device=x.device)
    places = torch.searchsorted((x != 0).flatten().cumsum(0), wanted, right=True)
    steps = torch.empty(x.shape, device="meta").stride()
    columns = [places // step % length for step, length in zip(steps, x.shape, strict=True)]
    return torch.stack(columns, 1).masked_fill((places == x.numel())[:, None], fill_value)


@rule("addbmm")
def addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor | None:
    if a.dim() != 3 or b.dim() != 3 or (a.shape[0], a.shape[2]) != b.shape[:2]:
        return None
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@rule("binary_cross_entropy")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor | None:
    if x.dtype != target.dtype or x.shape != target.shape or not x.is_floating_point():
        return None
    in_range = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    message = "binary_cross_entropy: all elements of input and target should be between 0 and 1"
    p = widened(checked(x, in_range, message))
    losses = (target.to(p) - 1) * (-p).log1p().clamp(min=-100) - target * p.log().clamp(min=-100)
    if weight is not None:
        losses *= weight
    return (losses, losses.mean(), losses.sum())[reduction].to(x.dtype)


@rule("roll")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor | None:
    if not shifts:
        return None
    rolled = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = rolled.shape[dim]
        front, back = rolled.tensor_split([-shift % max(size, 1)], dim)
        rolled = torch.cat([back, front], dim)
    return rolled.view(x.shape)


@rule("embedding_renorm_")
def embedding_renorm(table: Tensor, indices: Tensor, most: float, p: float) -> Tensor | None:
    if table.dim() != 2:
        return None
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, p, 1, keepdim=True)
    shrunk = torch.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return table.index_put((indices.flatten(),), shrunk)


@rule("narrow_copy")
def narrow_copy(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.narrow(dim, start, length).contiguous()


@rule("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Any, std: Any, *, generator: torch.Generator | None) -> Tensor | None:
    if isinstance(std, Tensor):
        std = checked(std, std >= 0, "normal expects all elements of std >= 0.0")
    elif std < 0:
        return None
    noise = torch.empty_like(mean + std).normal_(generator=generator)
    return noise.mul_(std).add_(mean)


@rule("native_dropout")
def native_dropout(x: Tensor, p: float, train: bool | None) -> Sequence[Tensor] | None:
    if train is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * kept * (1 / (1 - p) if p < 1 else 0.0), kept) if x.is_floating_point() else None


def _triangle(indices: Any, *sizes: int, device: torch.device, **options: Any) -> Tensor:
    """They depend on no tensor, so the host makes them."""
    found: Tensor = indices(*sizes, dtype=options.get("dtype") or torch.int64).to(device)
    return found


kernel("tril_indices")(functools.partial(_triangle, torch.tril_indices))
kernel("triu_indices")(functools.partial(_triangle, torch.triu_indices))


def _other_dims(x: Tensor, dim: int) -> list[int]:
    return [each for each in range(x.dim()) if each != dim]


@rule("_weight_norm_interface")
def weight_norm(direction: Tensor, size: Tensor, dim: int) -> list[Tensor] | None:
    if direction.dim() < 2:
        return None
    norms = torch.linalg.vector_norm(widened(direction), 2, _other_dims(direction, dim), True)
    return [(direction * (size / norms)).to(direction.dtype), norms]


@rule("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: Tensor, direction: Tensor, size: Tensor, norms: Tensor, dim: int
) -> list[Tensor] | None:
    if direction.dim() < 2:
        return None
    along = (widened(grad) * direction).sum(_other_dims(direction, dim), True) / norms
    slopes = size / norms * (grad - direction * (along / norms))
    return [slopes.to(direction.dtype), along.to(size.dtype)]


@rule("mvlgamma")
def multivariate_log_gamma(x: Tensor, p: int) -> Tensor | None:
    if p < 1 or x.dtype == torch.bool or x.is_complex():
        return None
    real = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    halves = torch.arange(p, device=x.device, dtype=real.dtype) / 2
    return (real[..., None] - halves).lgamma().sum(-1) + p * (p - 1) / 4 * math.log(math.pi)


@kernel("instance_norm", above_autograd=True)
def instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *statistics_and_options: Any
) -> Tensor:
    """As a group norm. PyTorch merges samples with channels, which would reorder channels-last."""
    mean, variance, uses_input, _, epsilon, _ = statistics_and_options
    area = math.prod(x.shape[2:])
    is_usual = uses_input and mean is None and variance is None and area > 1 and x.numel() > 0
    if is_usual and all(each is None or each.shape == x.shape[1:2] for each in (weight, bias)):
        sizes = x.size(0), x.size(1), area, x.size(1)
        return torch.native_group_norm(x.contiguous(), weight, bias, *sizes, epsilon)[0]
    result: Tensor = op_named("instance_norm").decompose(x, weight, bias, *statistics_and_options)
    return result


@kernel("_gather_sparse_backward", above_autograd=True)
def gather_backward(x: Tensor, dim: int, index: Tensor, grad: Tensor) -> Tensor:
    return grad.new_zeros(x.shape).scatter_add(dim, index, grad)
