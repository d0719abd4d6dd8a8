"""Pads batches to a few lengths, so that a device which must compile needs few programs."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch


class Buckets:
    """Pads `dim` to the least of `lengths` that holds it, or else to a multiple of the greatest.

    Padding changes a result unless the model ignores it, so nothing is guessed: `fill` names each
    entry to pad, by key or position, and gives its value. For a batch that is one tensor, it is
    that value. `side` is "right" or "left".
    """

    def __init__(
        self,
        lengths: Iterable[int],
        fill: Mapping[Any, float] | float,
        dim: int = 1,
        side: str = "right",
    ) -> None:
        self._lengths = sorted(lengths)
        if not self._lengths or not all(isinstance(n, int) and n > 0 for n in self._lengths):
            raise ValueError(f"Buckets: lengths must be positive integers, but are {self._lengths}")
        if side not in ("right", "left"):
            raise ValueError(f"Buckets: side must be 'right' or 'left', but is {side!r}")
        self._fill, self._dim, self._side = fill, dim, side

    def __call__(self, batch: Any) -> Any:
        """A padded copy of the same type."""
        if not isinstance(self._fill, Mapping):
            return self._pad(batch, self._fill, "the batch")
        padded = list(batch) if isinstance(batch, tuple) else copy.copy(batch)
        for key, value in self._fill.items():
            if key not in (keys := _keys_of(batch)):
                raise ValueError(f"Buckets: fill names {key!r}, but the batch has only {keys}")
            padded[key] = self._pad(batch[key], value, f"entry {key!r}")
        return getattr(batch, "_make", type(batch))(padded) if isinstance(batch, tuple) else padded

    def _pad(self, tensor: object, value: float, name: str) -> torch.Tensor:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"Buckets: {name} is a {type(tensor).__name__}, and not a tensor")
        if not -tensor.dim() <= self._dim < tensor.dim():
            raise ValueError(f"Buckets: {name} has sizes {[*tensor.shape]}, and no dim {self._dim}")
        sizes = list(tensor.shape)
        length = sizes[self._dim]
        sizes[self._dim] = next(
            (each - length for each in self._lengths if each >= length), -length % self._lengths[-1]
        )
        parts = [tensor, tensor.new_full(sizes, value)]
        return torch.cat(parts if self._side == "right" else parts[::-1], self._dim)


def _keys_of(batch: object) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch)
    return list(range(len(batch))) if isinstance(batch, tuple | list) else []
