"""Runs a function on a thread for each of this process's replicas."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable

from torch_xla._execution import closures, ending
from torch_xla._extension import _C
from torch_xla._job import membership

# How long the other threads get to end by themselves after a failure, and again once told to.
_GRACE_SECONDS = 1.5


def run(fn: Callable[[], object]) -> None:
    """Raises the first failure. A lone replica runs on the calling thread."""
    if membership.replica_count() == 1:
        fn()
        return
    failures: list[tuple[int, BaseException]] = []
    threads = [
        threading.Thread(target=_replica, args=(fn, i, failures), name=f"xla:{i}", daemon=True)
        for i in range(membership.replica_count())
    ]
    try:
        for thread in threads:
            thread.start()
        _wait(threads, until=lambda: bool(failures))
        _wait_briefly(threads)
    finally:
        failed = failures.copy()
        _stop(threads)
    if failed:
        (rank, error), *others = failed
        error.add_note(f"Raised in rank {rank}.")
        for rank, other in others:
            error.add_note(f"Then rank {rank} raised {ending.explain(other)}")
        raise error


def _replica(
    fn: Callable[[], object], index: int, failures: list[tuple[int, BaseException]]
) -> None:
    _C.set_current_index(index)
    rank = membership.place().rank
    try:
        try:
            fn()
        except SystemExit as leaving:
            if leaving.code:
                raise
        ending.finish_work()
        _C.leave_job()
    except BaseException as error:
        # Listed before the peers are told, so that it is earlier than what it causes.
        failures.append((rank, error))
        _C.fail_job(ending.explain(error))
        closures.forget()
        # The device outlives the job, and its next user must not inherit these calls or errors.
        for drain in (_C.submit_effects, _C.wait_until_idle):
            with contextlib.suppress(Exception):
                drain()


def _wait(threads: list[threading.Thread], until: Callable[[], bool]) -> None:
    for thread in threads:
        while thread.is_alive() and not until():
            thread.join(0.05)


def _wait_briefly(threads: list[threading.Thread]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    _wait(threads, until=lambda: time.monotonic() > deadline)


def _stop(threads: list[threading.Thread]) -> None:
    """Ends their waits for each other, and raises KeyboardInterrupt in those that run Python."""
    own = _C.current_index()
    for index, thread in enumerate(threads):
        if thread.is_alive() and thread.ident:
            _C.set_current_index(index)
            _C.fail_job("the launcher has stopped it")
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident), ctypes.py_object(KeyboardInterrupt)
            )
    _C.set_current_index(own)
    _wait_briefly(threads)
