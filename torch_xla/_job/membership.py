"""Joins this process to its job, once, when something first needs its peers."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator
from datetime import timedelta

from torch._C._distributed_c10d import PrefixStore, Store

from torch_xla import _plugins
from torch_xla._extension import _C
from torch_xla._job import hosts, spmd_mode, stores
from torch_xla._settings import choices, places
from torch_xla._settings.places import Place

_lock = threading.RLock()
_joined: Place | None = None
# What the environment said when a parent of this forked process joined its own job.
_parents_place: Place | None = None
_joined_from: Place | None = None
# By device, while the devices are replicas that run native collectives.
_replicas: list[Place] = []
_plugin_store: Store | None = None


def has_peers() -> bool:
    return bool(_replicas) or (_joined is not None and _joined.world_size > 1)


def replica_count() -> int:
    """In this process."""
    return len(_replicas) or 1


def process_place() -> Place:
    """Follows the environment until the process has peers."""
    return _joined if _joined and _joined.world_size > 1 else places.from_environment()


def place() -> Place:
    """The place of the calling thread's replica."""
    if _replicas:
        return _replicas[_C.current_index()]
    own = process_place()
    return join() if own.world_size > 1 and _plugins.current().decides_ranks else own


def join(has_threads: bool = False) -> Place:
    """Joins the job that the environment describes. Waits for all of its ranks."""
    if _replicas:
        return place()
    with _lock:
        own = process_place()
        has_replicas = _plugins.current().connects_processes and not spmd_mode.is_on()
        if not _replicas and own.world_size > 1 and has_replicas:
            _join_devices(own, has_threads)
        return place() if _replicas else _join_processes()


def plugin_store() -> Store:
    """Waits for all processes, since a plugin would do so in silence and deaf to Ctrl-C."""
    global _plugin_store
    with _lock:
        if _plugin_store is None:
            own, timeout = process_place(), _prepare()
            if own.local_size == own.world_size:
                _join_processes()
                _plugin_store = stores.of_host(timeout)
            else:
                # A store can outlive a failed attempt.
                prefix = f"lockstep/{places.attempt()}"
                store = PrefixStore(prefix, stores.at_master(own, timeout))
                hosts.wait_for_all(store, own, timeout)
                _plugin_store = store
        return _plugin_store


def _join_devices(own: Place, has_threads: bool) -> None:
    """Does nothing for a plugin that sees only its own process's devices."""
    store = plugin_store()
    count, total = _C.device_count(), _C.job_device_count()
    if total == count:
        return
    if total != count * own.world_size:
        raise RuntimeError(
            f"the job has {own.world_size} processes, and this one has {count} of the plugin's "
            f"{total} devices. Every process must have as many."
        )
    if count > 1 and not has_threads:
        raise RuntimeError(
            f"this process has {count} devices, each of which needs a thread. Start the training "
            "function with torch_xla.launch."
        )
    _make_replicas(own, PrefixStore("peers", store))


@contextlib.contextmanager
def of_threads(store: Store | None = None) -> Iterator[None]:
    """A job of this process's devices. With a store, they meet as those of several processes do."""
    _make_replicas(_join_processes(), store)
    try:
        yield
    finally:
        _replicas.clear()
        _C.part_devices()


def _make_replicas(own: Place, store: Store | None) -> None:
    _C.join_devices(store)
    count, total = _C.device_count(), _C.job_device_count()
    _replicas[:] = [
        dataclasses.replace(
            own,
            rank=_C.rank_of_device(index),
            local_rank=own.local_rank * count + index,
            world_size=total,
            local_size=own.local_size * count,
        )
        for index in range(count)
    ]


def _join_processes() -> Place:
    wanted = process_place()
    if wanted == _joined:
        return wanted
    timeout = _prepare()
    if wanted.local_size == wanted.world_size:
        return _connect(hosts.Layout(wanted))
    first_local_rank = wanted.rank - wanted.local_rank if places.knows_hosts() else None
    store = stores.at_master(wanted, timeout)
    return _connect(hosts.meet(store, wanted.rank, wanted.world_size, timeout, first_local_rank))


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
            f"a process that was forked from rank {process_place().rank} cannot take part in its "
            "collectives. Make the call in the rank itself."
        )
    timeout = choices.timeout()
    _C.set_default_timeout(timeout)
    return timeout


def _connect(layout: hosts.Layout) -> Place:
    global _joined, _joined_from
    own = layout.place
    first_local_rank = own.rank - own.local_rank
    _C.join(
        own.job,
        own.rank,
        own.world_size,
        first_local_rank,
        own.local_size,
        layout.starts,
        layout.names,
        layout.wires,
    )
    _joined, _joined_from = own, places.from_environment()
    return own


def _forget_in_child() -> None:
    global _lock, _joined, _parents_place, _plugin_store
    _replicas.clear()
    _plugin_store = None
    _lock, _joined, _parents_place = threading.RLock(), None, _joined_from


os.register_at_fork(after_in_child=_forget_in_child)
