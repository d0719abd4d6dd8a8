"""Runs a function on every rank, starting the ranks unless something else already has."""

import contextlib
import ctypes
import multiprocessing
import os
import secrets
import socket
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch._C._distributed_c10d import TCPStore

from torch_xla import _plugins
from torch_xla._execution import ending
from torch_xla._extension import _C
from torch_xla._job import membership, rank, spmd_mode, supervisor, threads
from torch_xla._plugins.platform import Pretence
from torch_xla._settings import choices, environment, places


def launch(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """Calls `fn(local_rank, *args)` on each rank, and returns when all have finished.

    Under torchrun, or with RANK and WORLD_SIZE set, this process is the rank. Otherwise it starts
    one for each device, and raises the first failure among them after ending the rest. They are
    processes, unless `start_method` is 'thread'.
    """
    if places.is_rank():
        run_as_rank(fn, tuple(args), lambda place: place.local_rank)
    else:
        start_ranks(fn, tuple(args), 1 if debug_single_process else None, start_method)


def _refuse_in_spmd_mode() -> None:
    spmd_mode.refuse("launch", "Call the function directly.")


def run_as_rank(
    fn: Callable[..., object], args: tuple[Any, ...], index_of: Callable[[places.Place], int]
) -> None:
    _refuse_in_spmd_mode()
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise RuntimeError(
            "a new rank called launch while it imported the main module. Put the call under "
            "`if __name__ == '__main__':`."
        )
    rank.set_client_defaults()
    try:
        membership.join(has_threads=True)
        threads.run(lambda: fn(index_of(membership.place()), *args))
        ending.finish_work()
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            _C.fail_job(ending.explain(error))
        raise


def start_threads(
    fn: Callable[..., object], args: tuple[Any, ...], count: int | None = None
) -> None:
    """Runs a replica on each device of this process."""
    if membership.has_peers() or membership.process_place().world_size > 1:
        raise RuntimeError("replicas cannot be started as threads of a process that is in a job")
    wanted = count or _plugins.current().thread_count()
    if wanted != _C.device_count():
        raise RuntimeError(
            f"cannot start {wanted} replicas as threads: this process has {_C.device_count()} "
            "devices. On the CPU, set CPU_NUM_DEVICES before the device is first used."
        )
    rank.set_client_defaults()
    with membership.of_threads():
        threads.run(lambda: fn(membership.place().rank, *args))
        ending.finish_work()


def start_ranks(
    fn: Callable[..., object], args: tuple[Any, ...], count: int | None, start_method: str
) -> None:
    """A `count` of 1 runs in this process, and None means a process for each device."""
    _refuse_in_spmd_mode()
    platform = _plugins.current()
    platform.find_plugin()  # One error here is clearer than one from each rank.
    if start_method == "thread" and count != 1 and not platform.pretence:
        start_threads(fn, args, count)
        return
    if platform.holds_devices and _C.is_started() and count != 1:
        raise RuntimeError(
            f"this process has taken the {platform.name} devices that its ranks need. "
            "Use the device only inside the function that is launched."
        )
    if platform.pretence and count != 1:
        with as_first_rank(platform.pretence, count or platform.process_count()):
            run_as_rank(fn, args, lambda place: place.rank)
        return
    variables = _rank_variables(count or platform.process_count())
    if count != 1:
        platform.place_ranks(variables)
    if count == 1:
        with environment.overridden(variables[0]):
            run_as_rank(fn, args, lambda place: place.rank)
        return
    if start_method == "fork" and _C.is_started():
        warnings.warn(
            "this process has used the xla device, which does not survive a fork, so the ranks "
            "are started with 'spawn'",
            stacklevel=3,
        )
        start_method = "spawn"
    if start_method == "fork":
        _stop_openmp_threads()
    if not choices.rank_threads():
        share = max(1, len(os.sched_getaffinity(0)) // len(variables))
        for own in variables:
            own["OMP_NUM_THREADS"] = str(share)
    supervisor.run(fn, args, variables, start_method)


@contextlib.contextmanager
def as_first_rank(pretence: Pretence, count: int) -> Iterator[None]:
    """Makes this process rank 0 of a job whose other ranks are pretended."""
    pretence.device_count = count
    # For `env://`, whose own server would wait for the others.
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    served = {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port)}
    variables = _rank_variables(count)[0] | served | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    with membership.of_threads(), environment.overridden(variables):
        yield


def _rank_variables(count: int) -> list[dict[str, str]]:
    common = dict.fromkeys(
        ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "PJRT_LOCAL_PROCESS_COUNT"), str(count)
    )
    common["LOCKSTEP_JOB"] = secrets.token_hex(8)
    # Lockstep needs no port. These are for a rank that uses `env://`.
    common["MASTER_ADDR"] = places.master_address()[0]
    common["MASTER_PORT"] = places.given_master()[1] or _free_port()
    own = ("RANK", "LOCAL_RANK", "PJRT_LOCAL_PROCESS_RANK")
    return [common | dict.fromkeys(own, str(index)) for index in range(count)]


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def _stop_openmp_threads() -> None:
    """A forked child would wait for ever for OpenMP threads that only its parent has."""
    soft_pause = 1
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(soft_pause)
