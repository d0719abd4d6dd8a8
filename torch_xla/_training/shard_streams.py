"""Gives each shard of a DTensor random numbers of its own, and its replicas the same ones."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from torch_xla._device import devices

if TYPE_CHECKING:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec


def _branch(state: torch.Tensor, label: object) -> torch.Tensor:
    """Any 8 bytes are a state. How many numbers an op draws depends on the op and the shard's size,
    so a branch starts far off in the stream instead of where the one before it would end."""
    digest = hashlib.blake2b(repr((state.tolist(), label)).encode(), digest_size=len(state))
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8)


@contextlib.contextmanager
def drawing_for(spec: "DTensorSpec", given: torch.Generator | None) -> Iterator[None]:
    """The op draws from the default generator. Ranks whose states were equal stay equal."""
    default = devices.generator_of(None)
    source = given or default
    start, default_state = source.get_state(), default.get_state()
    shard = [
        coordinate
        for coordinate, placement in zip(
            spec.mesh.get_coordinate() or (), spec.placements, strict=False
        )
        if not (placement.is_replicate() or placement.is_partial())
    ]
    default.set_state(_branch(start, shard) if any(shard) else start)
    try:
        yield
    finally:
        end = _branch(start, "next") if shard else default.get_state()
        default.set_state(default_state)
        source.set_state(end)
