"""Products of several factors that PyTorch would take apart into many small ops."""

import math
from collections.abc import Sequence
from string import ascii_letters

import torch
from torch import Tensor

from torch_xla._rules.registry import rule

_MOST_ELEMENTS_HELD = 1 << 22


@rule("linalg_cross")
def cross(a: Tensor, b: Tensor, *, dim: int) -> Tensor | None:
    if a.dim() != b.dim() or (a.shape[dim], b.shape[dim]) != (3, 3) or a.dtype != b.dtype:
        return None
    x, y = a.unbind(dim), b.unbind(dim)
    parts = [x[i - 2] * y[i - 1] - x[i - 1] * y[i - 2] for i in range(3)]
    return torch.stack(parts, dim).contiguous()


@rule("_trilinear")
def trilinear(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    missing_in_a: Sequence[int],
    missing_in_b: Sequence[int],
    missing_in_c: Sequence[int],
    summed: Sequence[int],
    unrolled: int,
) -> Tensor:
    """`F.bilinear` and its gradients. Eager takes one place of the `unrolled` dim at a time."""
    rank = a.dim() + len(missing_in_a)

    def without(dims: Sequence[int]) -> str:
        left_out = {dim % rank for dim in dims}
        return "".join(ascii_letters[i] for i in range(rank) if i not in left_out)

    names = [without(each) for each in (missing_in_a, missing_in_b, missing_in_c)]
    factors, kept, cut = (a, b, c), without(summed), ascii_letters[unrolled]
    sizes = {
        letter: size
        for name, x in zip(names, factors, strict=True)
        for letter, size in zip(name, x.shape, strict=True)
    }
    held = "".join(sorted(set(names[0] + names[1]) & set(names[2] + kept)))
    each_place = math.prod(sizes[letter] for letter in held if letter != cut)
    step = max(_MOST_ELEMENTS_HELD // max(each_place, 1), 1)
    pieces = []
    for start in range(0, max(sizes[cut], 1), step):
        length = min(step, sizes[cut] - start)
        x, y, z = (
            x.narrow(name.index(cut), start, length) if cut in name else x
            for name, x in zip(names, factors, strict=True)
        )
        first = torch.einsum(f"{names[0]},{names[1]}->{held}", x, y)
        pieces.append(torch.einsum(f"{held},{names[2]}->{kept}", first, z))
    if cut in kept:
        return torch.cat(pieces, kept.index(cut))
    return torch.stack(pieces).sum(0, dtype=a.dtype)
