"""Collectives on host data, which wait for the other ranks."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch_xla._execution import steps
from torch_xla._extension import _C
from torch_xla._job import membership
from torch_xla._training import transfers

_Result = TypeVar("_Result")


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Syncs, waits for every rank in `replicas` (by default all), and returns their payloads.

    Ranks that meet with different tags all get an error.
    """
    if not isinstance(payload, bytes):
        raise TypeError(f"rendezvous: the payload must be bytes, but is {type(payload)}")
    world_size = membership.join().world_size
    steps.sync()
    return _C.rendezvous(str(tag), payload, list(replicas or range(world_size)))


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], _Result]) -> _Result:
    """Applies `reduce_fn` to the list of every rank's `data`, with its tensors on the CPU."""
    payloads = rendezvous(tag, pickle.dumps(transfers._maybe_convert_to_cpu(data)))
    return reduce_fn([pickle.loads(payload) for payload in payloads])
