"""`spawn`, and two locks that its ranks can share."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from torch_xla._compatibility import absent
from torch_xla._job import host_lock, launch, membership
from torch_xla._settings import places

__getattr__ = absent.refusing(
    __name__, {"create_optimized_replica_groups": "List the groups' ranks yourself."}
)

_Result = TypeVar("_Result")


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Calls `fn(global_ordinal, *args)` on `nprocs` ranks, by default one for each device.

    It always waits for them, whatever `join` and `daemon` say. One rank runs in this process, and
    so does the rank that this process already is under torchrun.
    """
    if nprocs is not None and (not isinstance(nprocs, int) or nprocs < 1):
        raise ValueError(f"spawn: nprocs must be None or at least 1, but is {nprocs!r}")
    if not places.is_rank():
        launch.start_ranks(fn, tuple(args), nprocs, start_method)
        return
    place = membership.process_place()
    if nprocs not in (None, place.local_size, place.world_size):
        raise ValueError(
            f"spawn: nprocs is {nprocs}, but this process is already rank {place.rank} of "
            f"{place.world_size}. Leave nprocs out, or unset RANK and WORLD_SIZE."
        )
    launch.run_as_rank(fn, tuple(args), lambda joined: joined.rank)


class MpSerialExecutor:
    """Lets one rank of a host at a time run a function, such as a download."""

    def run(self, fn: Callable[[], _Result]) -> _Result:
        with host_lock.held():
            return fn()


class MpModelWrapper:
    """Lets one rank of a host at a time move a model to its device."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> torch.nn.Module:
        with host_lock.held():
            return self._model.to(device)
