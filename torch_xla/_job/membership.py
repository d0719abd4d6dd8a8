"""Joins this process to its job, once, when something first needs its peers."""

import os
import threading
from datetime import timedelta

from torch._C._distributed_c10d import Store

from torch_xla import _environment
from torch_xla._extension import core
from torch_xla._job import hosts, places, stores
from torch_xla._job.places import Place

_lock = threading.Lock()
_joined: Place | None = None
# What the environment said when a parent of this forked process joined its own job.
_parents_place: Place | None = None
_joined_from: Place | None = None


def has_peers() -> bool:
    return _joined is not None and _joined.world_size > 1


def place() -> Place:
    """Follows the environment until the process has peers."""
    return _joined if _joined and has_peers() else places.from_environment()


def join() -> Place:
    """Joins the job that the environment describes. Waits for all of its ranks."""
    with _lock:
        wanted = place()
        if wanted == _joined:
            return wanted
        timeout = _prepare()
        if wanted.local_size == wanted.world_size:
            return _connect(hosts.Layout(wanted))
        first_local_rank = wanted.rank - wanted.local_rank if places.knows_hosts() else None
        store = stores.at_master(wanted, timeout)
        return _connect(
            hosts.meet(store, wanted.rank, wanted.world_size, timeout, first_local_rank)
        )


def join_as(rank: int, world_size: int, store: Store) -> Place:
    """For a process group that was given its rank and size, perhaps with no variables set."""
    if world_size > 1 and place().world_size == 1:
        with _lock:
            return _connect(hosts.meet(store, rank, world_size, _prepare()))
    known = place()
    if (known.rank, known.world_size) != (rank, world_size):
        raise ValueError(
            f"init_process_group was given rank {rank} of {world_size}, but this process is rank "
            f"{known.rank} of {known.world_size}. Use init_method='xla://', which needs neither."
        )
    return join()


def _prepare() -> timedelta:
    if _parents_place == places.from_environment():
        raise RuntimeError(
            f"a process that was forked from rank {place().rank} cannot take part in its "
            "collectives. Make the call in the rank itself."
        )
    timeout = timedelta(seconds=_environment.read_int("LOCKSTEP_TIMEOUT", 1800, lowest=1))
    core.set_default_timeout(timeout)
    return timeout


def _connect(layout: hosts.Layout) -> Place:
    global _joined, _joined_from
    own = layout.place
    first_local_rank = own.rank - own.local_rank
    core.join(
        own.job,
        own.rank,
        own.world_size,
        first_local_rank,
        own.local_size,
        layout.starts,
        layout.gloo,
    )
    _joined, _joined_from = own, places.from_environment()
    return own


def _forget_in_child() -> None:
    global _lock, _joined, _parents_place
    _lock, _joined, _parents_place = threading.Lock(), None, _joined_from


os.register_at_fork(after_in_child=_forget_in_child)
