"""Elementwise functions that no primitive has: by the platform's library, or else portably."""

import functools
import math

import torch
from torch import Tensor

from torch_xla._rules import library, recurrences, special_functions
from torch_xla._rules.registry import op_named, rule

_PORTABLE = special_functions.PORTABLE | recurrences.PORTABLE
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _operands(name: str, given: tuple[Tensor | float, ...]) -> list[Tensor]:
    """In the result's dtype. Eager says which that is, or raises if it has no kernel for them."""
    samples = [
        torch.ones([1] * bool(each.dim()), dtype=each.dtype) if isinstance(each, Tensor) else each
        for each in given
    ]
    dtype = op_named(name).overloadpacket(*samples).dtype
    device = next(
        each.device for each in given if isinstance(each, Tensor) and each.device.type == "xla"
    )
    return [
        torch.full((), float(each), dtype=dtype, device=device)
        if not isinstance(each, Tensor) or each.is_cpu
        else each.to(dtype)
        for each in given
    ]


def _lowered(name: str, *given: Tensor | float) -> Tensor:
    operands = _operands(name, given)
    result = torch.empty_like(functools.reduce(torch.add, operands))
    if library.exists():
        return library.call(name, [result], *operands)[0]
    return result.copy_(_PORTABLE[name](*(each.double() for each in operands)))


for _name in _PORTABLE:
    rule(_name)(functools.partial(_lowered, _name))


def _bits_of(x: Tensor) -> Tensor:
    return x.contiguous().view(_BITS[x.element_size()])


@rule("nextafter")
def nextafter(*given: Tensor | float) -> Tensor:
    x, goal = torch.broadcast_tensors(*_operands("nextafter", given))
    bits, goal_bits = _bits_of(x), _bits_of(goal)
    limits = torch.iinfo(bits.dtype)
    size, goal_size = bits & limits.max, goal_bits & limits.max
    shrinks = (size > goal_size) | ((bits ^ goal_bits) < 0)
    moved = torch.where(size == 0, (goal_bits & limits.min) | 1, bits + 1 - 2 * shrinks.to(bits))
    is_there = (bits == goal_bits) | ((size | goal_size) == 0)
    found = torch.where(is_there, goal_bits, moved).view(x.dtype)
    return torch.empty_like(x + goal).copy_(torch.where(x.isnan() | goal.isnan(), torch.nan, found))


@rule("frexp.Tensor")
def frexp(x: Tensor) -> list[Tensor] | None:
    if not x.is_floating_point():
        return None
    # On the bits alone, since arithmetic flushes denormals. Their bits, as a number, are normal.
    bits, digits = _bits_of(x), round(-math.log2(torch.finfo(x.dtype).eps))
    limits = torch.iinfo(bits.dtype)
    size, half = bits & limits.max, (1 << (limits.bits - digits - 2)) - 2
    is_tiny, is_plain = size < 1 << digits, (size != 0) & x.isfinite()
    normal = torch.where(is_tiny, _bits_of(size.to(x.dtype)), size)
    exponent = (normal >> digits).int() - half - is_tiny * (half + digits)
    fraction = (bits & limits.min) | (normal & ((1 << digits) - 1)) | (half << digits)
    return [
        torch.empty_like(x).copy_(torch.where(is_plain, fraction, bits).view(x.dtype)),
        torch.empty_like(x, dtype=torch.int32).copy_(exponent * is_plain),
    ]


@rule("hash_tensor")
def hash_tensor(x: Tensor, dims: list[int], *, keepdim: bool, mode: int) -> Tensor | None:
    """The exclusive or of the elements' 64 bits, one bit at a time."""
    if mode != 0 or x.is_complex() or x.numel() == 0:
        return None
    words = _bits_of(x.double()) if x.is_floating_point() else x.long()
    if x.dim() == 0:
        return words.clone().view(torch.uint64) if set(dims) <= {0, -1} else None
    places = torch.arange(64, device=x.device)
    reduced = [range(x.dim())[dim] for dim in dims] or list(range(x.dim()))
    parities = ((words[..., None] >> places) & 1).sum(reduced, keepdim) & 1
    return (parities << places).sum(-1).view(torch.uint64)
