"""`unfold` and `fold` of overlapping patches, as one strided slice for each place in a patch."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_xla._rules.decompositions import decomposed
from torch_xla._rules.registry import rule, widened

# Beyond these, one gather or scatter makes the smaller program.
_MOST_TAPS = 49

Pair = Sequence[int]


def _taps(
    image: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair
) -> list[tuple[slice, ...]]:
    """For each place in a patch, where all patches have it in the padded image, unless unusual."""
    if any(len(each) != 2 for each in (image, kernel, dilation, padding, stride)):
        return []
    if min(*image, *kernel, *dilation, *stride) < 1 or min(padding) < 0:
        return []
    lines = []
    for size, taps, gap, margin, step in zip(image, kernel, dilation, padding, stride, strict=True):
        reach = size + 2 * margin - gap * (taps - 1)
        if reach < 1:
            return []
        lines.append([slice(i * gap, i * gap + reach, step) for i in range(taps)])
    return list(itertools.product(*lines)) if math.prod(kernel) <= _MOST_TAPS else []


@rule("im2col")
def im2col(x: Tensor, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Tensor:
    taps = _taps(x.shape[-2:], kernel, dilation, padding, stride)
    if not taps or x.dim() not in (3, 4) or x.numel() == 0:
        return cast(Tensor, decomposed("im2col", x, kernel, dilation, padding, stride))
    padded = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    columns = torch.stack([padded[..., down, across] for down, across in taps], -3)
    return columns.reshape(*x.shape[:-3], x.shape[-3] * len(taps), -1).contiguous()


@rule("col2im")
def col2im(
    columns: Tensor, image: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair
) -> Tensor:
    taps = _taps(image, kernel, dilation, padding, stride)
    if not taps or columns.dim() not in (2, 3) or columns.numel() == 0:
        return cast(Tensor, decomposed("col2im", columns, image, kernel, dilation, padding, stride))
    terms = widened(columns) if columns.is_floating_point() else columns
    terms = terms.unflatten(-2, (-1, len(taps)))
    sizes = [size + 2 * margin for size, margin in zip(image, padding, strict=True)]
    padded = terms.new_zeros(*terms.shape[:-2], *sizes)
    for (down, across), term in zip(taps, terms.unbind(-2), strict=True):
        cells = padded[..., down, across]
        cells += term.reshape(cells.shape)
    inside: Tensor = padded.narrow(-2, padding[0], image[0]).narrow(-1, padding[1], image[1])
    return inside.to(columns.dtype).contiguous()
