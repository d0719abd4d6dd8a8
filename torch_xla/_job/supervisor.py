"""Watches the ranks that `launch` started. When one fails, it ends the rest and says why.

A rank may have work to save: after a signal for the job, or once a collective of its own has
failed.
"""

import contextlib
import dataclasses
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch.multiprocessing  # noqa: F401  (It lets tensors be arguments.)

from torch_xla._extension import _C
from torch_xla._job import rank
from torch_xla._job.board import Board
from torch_xla._settings import choices, environment

# How long ranks get to end by themselves after a failure, and again after SIGTERM.
_GRACE_SECONDS = 1.5
# How long a signal for the whole job may take to reach every rank.
_SPREAD_SECONDS = 0.25
_POLL_SECONDS = 0.1


class RankTraceback(Exception):  # noqa: N818  (It carries text, and is never raised.)
    """Shows a rank's traceback above the launcher's."""


class _Terminated(BaseException):
    """What KeyboardInterrupt is to SIGINT."""


@dataclasses.dataclass
class _Rank:
    index: int
    process: BaseProcess
    pipe: multiprocessing.connection.Connection
    signals_seen: multiprocessing.connection.Connection
    board: Board
    report: rank.Report | None = None
    signals: bytes = b""

    def has_failed(self) -> bool:
        return bool(self.report or self.process.exitcode)

    def has_seen(self, number: signal.Signals) -> bool:
        if self.signals_seen.poll():
            self.signals += os.read(self.signals_seen.fileno(), 1 << 16)
        return number in self.signals

    def may_be_saving(self) -> bool:
        """It has caught a signal to stop, or the error of a collective."""
        was_told = self.has_seen(signal.SIGTERM) or self.has_seen(signal.SIGINT)
        return (
            self.process.is_alive() and not self.report and (was_told or self.board.shows_failure())
        )

    def send(self, number: signal.Signals) -> None:
        if self.process.is_alive() and self.process.pid:
            os.kill(self.process.pid, number)
            os.kill(self.process.pid, signal.SIGCONT)  # It may be frozen.

    def take_report(self) -> None:
        if not self.pipe.closed and self.pipe.poll():
            with self.pipe, contextlib.suppress(EOFError, OSError):
                self.report = self.pipe.recv()

    def distance_from_cause(self) -> tuple[int, float]:
        """Deaths come first, and errors that only pass on another rank's failure last."""
        if not self.report:
            return 0, 0
        return (2 if _C.passes_on_failure(self.report.summary) else 1), self.report.time

    def describe(self) -> str:
        code = self.process.exitcode or 0
        if self.report:
            return f"raised {self.report.summary}"
        if self.process.exitcode is None:
            return "was still running"
        if code >= 0:
            return f"exited with status {code}; see its output" if code else "had finished"
        names = {each.value: each.name for each in signal.Signals}
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"


def run(
    fn: Callable[..., object],
    args: tuple[Any, ...],
    variables: list[dict[str, str]],
    start_method: str,
) -> None:
    context: Any = multiprocessing.get_context(start_method)
    if start_method == "forkserver":
        # Started later, it would pass the first rank's variables on to all that it ever forks.
        multiprocessing.forkserver.ensure_running()
    time_to_save = choices.time_to_save().total_seconds()
    ranks: list[_Rank] = []
    with contextlib.ExitStack() as cleanup:
        for own in variables:
            reader, writer = context.Pipe(duplex=False)
            signals_seen, signals_writer = context.Pipe(duplex=False)
            board = cleanup.enter_context(contextlib.closing(Board()))
            process = context.Process(
                target=rank.main, args=(fn, args, own, writer, signals_writer, board.address)
            )
            # A spawned rank imports the main module before it is given its arguments.
            with writer, signals_writer, environment.overridden(own):
                process.start()
            ranks.append(_Rank(int(own["RANK"]), process, reader, signals_seen, board))
            cleanup.callback(_end, ranks[-1])
        try:
            with _raising_on_sigterm():
                _see_through(ranks, time_to_save)
        except _Terminated:
            _pass_on(signal.SIGTERM, ranks, time_to_save)
            cleanup.close()
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            _pass_on(signal.SIGINT, ranks, time_to_save)
            raise
        except SystemExit:
            # As from the program's own handler of SIGTERM.
            if not any(map(_Rank.has_failed, ranks)):
                _pass_on(signal.SIGTERM, ranks, time_to_save)
            raise


@contextlib.contextmanager
def _raising_on_sigterm() -> Iterator[None]:
    """Unless the program has a handler of its own. The ranks would die with their launcher."""

    def terminate(*_: object) -> None:
        raise _Terminated

    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _see_through(ranks: list[_Rank], time_to_save: float) -> None:
    _watch(ranks, until=lambda: any(each.has_failed() for each in ranks))
    _watch(ranks, until=_after(_GRACE_SECONDS))
    is_late = _after(time_to_save)
    _watch(ranks, until=lambda: is_late() or not any(map(_Rank.may_be_saving, ranks)))
    failed = sorted(filter(_Rank.has_failed, ranks), key=_Rank.distance_from_cause)
    if not failed:
        return
    print(_table([*failed, *(each for each in ranks if each not in failed)]), file=sys.stderr)
    error = _first_cause(failed)
    for each in ranks:
        each.send(signal.SIGTERM)
    _watch(ranks, until=_after(_GRACE_SECONDS))
    raise error


def _pass_on(number: signal.Signals, ranks: list[_Rank], time_to_save: float) -> None:
    """A rank gets the signal once, for a second one would interrupt its saving."""
    is_late = _after(time_to_save)
    _watch(ranks, until=_after(_SPREAD_SECONDS))
    for each in ranks:
        if not each.has_seen(number):
            each.send(number)
    _watch(ranks, until=_after(min(_GRACE_SECONDS, time_to_save)))
    if busy := [each.index for each in ranks if each.process.is_alive()]:
        print(
            f"torch_xla: waiting up to {time_to_save:g} s (LOCKSTEP_SAVE_TIMEOUT) for "
            f"{_C.name_ranks(busy)} to finish. A second {number.name} ends the job now.",
            file=sys.stderr,
        )
    _watch(ranks, until=is_late)


def _table(ranks: list[_Rank]) -> str:
    rows = [("rank", "state", "last collective")]
    rows += [(str(each.index), _shortened(each.describe()), each.board.read()) for each in ranks]
    width = max(len(state) for _, state, _ in rows)
    lines = (f"  {index:<6}{state:<{width}}  {call}" for index, state, call in rows)
    return "\n".join(["torch_xla: the job has failed. The first cause is on top.", *lines])


def _shortened(text: str, width: int = 64) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def _after(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def _watch(ranks: list[_Rank], until: Callable[[], bool]) -> None:
    """Also returns when no rank is left."""
    while True:
        running = [each.process.sentinel for each in ranks if each.process.is_alive()]
        for each in ranks:
            each.take_report()
        if not running or until():
            return
        pipes = [each.pipe for each in ranks if not each.pipe.closed]
        # A rank's own children can hold these open after it has died, hence the timeout.
        multiprocessing.connection.wait([*running, *pipes], _POLL_SECONDS)


def _end(each: _Rank) -> None:
    each.process.kill()
    each.process.join()
    each.pipe.close()
    each.signals_seen.close()


def _first_cause(failed: list[_Rank]) -> BaseException:
    first, *others = failed
    error = (
        first.report.rebuild()
        if first.report
        else RuntimeError(f"rank {first.index} {first.describe()}")
    )
    if first.report:
        error.add_note(f"Raised in rank {first.index}.")
        error.__cause__ = RankTraceback(f"rank {first.index} failed:\n{first.report.traceback}")
    for each in others:
        error.add_note(f"Then rank {each.index} {each.describe()}")
    return error
