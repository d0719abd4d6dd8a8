"""Draws which devices hold which part of a tensor."""

import math
import re

import numpy as np
import rich
import rich.table
import rich.text
import torch

from torch_xla import runtime
from torch_xla._extension import _C


def _holders(sharding: str) -> np.ndarray:
    """[row, column, copy]. All dims but the last count as rows."""
    if sharding in ("", "{replicated}"):
        return np.arange(runtime.global_runtime_device_count()).reshape(1, 1, -1)
    found = re.fullmatch(r"\{devices=\[([\d,]+)\]([\d,]+)( last_tile_dim_replicate)?\}", sharding)
    if found:
        counts, devices = (list(map(int, text.split(","))) for text in found.group(1, 2))
    if not found or math.prod(counts) != len(devices):
        raise ValueError(f"cannot draw the sharding {sharding!r}")
    copies = counts.pop() if found[3] else 1
    return np.reshape(devices, (-1, counts[-1], copies))


def visualize_sharding(
    sharding: str,
    use_color: bool = True,
    scale: float = 1.0,
    min_width: int = 9,
    max_width: int = 80,
) -> rich.table.Table:
    """Prints and returns a table with a cell for each tile."""
    table = rich.table.Table(show_header=False, show_lines=True)
    holders = _holders(sharding.strip())
    for _ in range(holders.shape[1]):
        table.add_column(justify="center", min_width=int(min_width * scale), max_width=max_width)
    for row in holders.tolist():
        names = [f"{runtime.device_type()} {cell if len(cell) > 1 else cell[0]}" for cell in row]
        colours = [f"color({1 + cell[0] % 6})" if use_color else "" for cell in row]
        table.add_row(*map(rich.text.Text, names, colours))
    rich.print(table)
    return table


def visualize_tensor_sharding(t: torch.Tensor, **kwargs: bool | float) -> rich.table.Table:
    """`kwargs` are those of `visualize_sharding`."""
    if t.device.type != "xla":
        raise ValueError(f"visualize_tensor_sharding: the tensor is on {t.device}, not on xla")
    return visualize_sharding(str(_C.tiling_of(t) or ""), **kwargs)  # type: ignore[arg-type]
