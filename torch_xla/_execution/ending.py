"""How a process ends its part in a job."""

import atexit
import multiprocessing.util
import sys
import traceback

from torch_xla._execution import closures
from torch_xla._extension import _C


def finish_work() -> None:
    """Runs the collectives that peers may be waiting for, and raises any error not yet seen."""
    closures.collect_background()
    _C.submit_effects()
    _C.wait_until_idle()
    _C.finish_side_calls()


def explain(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


def abandon_work(error: BaseException) -> None:
    """Tells the peers why this rank has stopped. Its pending collectives never run."""
    _C.fail_job(explain(error))
    _C.cancel()


def _end() -> None:
    # The interpreter notes an uncaught exception here; a prompt survives one.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for index in _C.running_indices() or [0]:
        _C.set_current_index(index)
        if error is None:
            try:
                finish_work()
            except BaseException as late:
                error = late
                traceback.print_exc()
                _C.fail_at_exit()
        if error is not None:
            abandon_work(error)
        _C.leave_job()
    _C.leave_compiles_behind()


def register() -> None:
    atexit.register(_end)
    # A child that multiprocessing forks runs only its finalizers.
    multiprocessing.util.register_after_fork(
        _end, lambda end: multiprocessing.util.Finalize(None, end, exitpriority=0)
    )
