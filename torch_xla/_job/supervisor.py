"""Watches the ranks that `launch` started. When one fails, it ends the rest and says why."""

import contextlib
import dataclasses
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import torch.multiprocessing  # noqa: F401  (It lets tensors be arguments.)

from torch_xla._extension import _C
from torch_xla._job import rank
from torch_xla._job.board import Board
from torch_xla._settings import environment

# How long ranks get to end by themselves after a failure, and again after SIGTERM.
_GRACE_SECONDS = 1.5
_POLL_SECONDS = 0.1


class RankTraceback(Exception):  # noqa: N818  (It carries text, and is never raised.)
    """Shows a rank's traceback above the launcher's."""


@dataclasses.dataclass
class _Rank:
    index: int
    process: BaseProcess
    pipe: multiprocessing.connection.Connection
    board: Board
    report: rank.Report | None = None

    def has_failed(self) -> bool:
        return bool(self.report or self.process.exitcode)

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
    ranks: list[_Rank] = []
    boards: list[Board] = []
    try:
        for own in variables:
            reader, writer = context.Pipe(duplex=False)
            boards.append(board := Board())
            process = context.Process(target=rank.main, args=(fn, args, own, writer, board.address))
            # A spawned rank imports the main module before it is given its arguments.
            with writer, environment.overridden(own):
                process.start()
            ranks.append(_Rank(int(own["RANK"]), process, reader, board))
        _watch(ranks, until=lambda: any(each.has_failed() for each in ranks))
        _watch(ranks, until=_grace_period())
        if failed := sorted(filter(_Rank.has_failed, ranks), key=_Rank.distance_from_cause):
            print(
                _table([*failed, *(each for each in ranks if each not in failed)]), file=sys.stderr
            )
            _raise_first_cause(failed)
    finally:
        _stop(ranks)
        for board in boards:
            board.close()


def _table(ranks: list[_Rank]) -> str:
    rows = [("rank", "state", "last collective")]
    rows += [(str(each.index), _shortened(each.describe()), each.board.read()) for each in ranks]
    width = max(len(state) for _, state, _ in rows)
    lines = (f"  {index:<6}{state:<{width}}  {call}" for index, state, call in rows)
    return "\n".join(["torch_xla: the job has failed. The first cause is on top.", *lines])


def _shortened(text: str, width: int = 64) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def _grace_period() -> Callable[[], bool]:
    deadline = time.monotonic() + _GRACE_SECONDS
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


def _stop(ranks: list[_Rank]) -> None:
    try:
        for each in ranks:
            if each.process.is_alive() and each.process.pid:
                os.kill(each.process.pid, signal.SIGTERM)
                os.kill(each.process.pid, signal.SIGCONT)  # It may be frozen.
        _watch(ranks, until=_grace_period())
    finally:
        for each in ranks:
            each.process.kill()
        for each in ranks:
            each.process.join()
            each.pipe.close()


def _raise_first_cause(failed: list[_Rank]) -> None:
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
    raise error
