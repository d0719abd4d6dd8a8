"""The main function of a process that `launch` started."""

import contextlib
import ctypes
import dataclasses
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from torch_xla._execution import ending
from torch_xla._extension import _C
from torch_xla._job import board, membership, threads
from torch_xla._settings import environment

_PR_SET_PDEATHSIG = 1


@dataclasses.dataclass(frozen=True)
class Report:
    """An exception on its way to the launcher."""

    time: float
    summary: str
    traceback: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException) -> "Report":
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        text = "".join(traceback.format_exception(error))
        return cls(time.monotonic(), ending.explain(error), text, pickled)

    def rebuild(self) -> BaseException:
        with contextlib.suppress(Exception):
            if isinstance(error := pickle.loads(self.pickled), BaseException):
                return error
        return RuntimeError(self.summary)


def set_client_defaults() -> None:
    # transformers' hub kernels know no xla device, and raise when a loaded model starts to train.
    environment.set_default("USE_HUB_KERNELS", "NO")


def main(
    fn: Callable[..., object],
    args: tuple[Any, ...],
    variables: dict[str, str],
    pipe: Connection,
    signals_seen: Connection,
    board_address: Path,
) -> None:
    _die_with_parent()
    if (launcher := multiprocessing.parent_process()) and not launcher.is_alive():
        return
    _tie_forks_to_this_process()
    # The launcher passes on only the signals that have not reached this rank by themselves.
    os.set_blocking(signals_seen.fileno(), False)
    signal.set_wakeup_fd(os.dup(signals_seen.fileno()), warn_on_full_buffer=False)
    environment.update(variables)
    _C.set_current_index(0)  # A parent that forks may have chosen another.
    board.keep(board_address)
    set_client_defaults()
    if cores := variables.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(cores))  # After a fork, torch has long read the variable.
    try:
        try:
            membership.join(has_threads=True)
            threads.run(lambda: fn(membership.place().rank, *args))
        except SystemExit as leaving:
            if leaving.code:
                raise
        ending.finish_work()
    except BaseException as error:
        # Reported before the peers are told, so that it is earlier than what it causes.
        pipe.send(Report.of(error))
        ending.abandon_work(error)
        sys.exit(1)
    _C.leave_job()


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _tie_forks_to_this_process() -> None:
    """So that a killed rank leaves no DataLoader workers behind.

    The kernel ties a child to the thread that forked it, so only the main thread's are tied.
    """
    rank, main_thread = os.getpid(), threading.get_ident()

    def in_child() -> None:
        if os.getppid() == rank and threading.get_ident() == main_thread:
            _die_with_parent()

    os.register_at_fork(after_in_child=in_child)
