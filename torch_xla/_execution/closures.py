"""Callbacks that wait for the next sync, so that logging does not split a step."""

import collections
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch_xla._extension import _C

# Each queued closure keeps its tensors alive, so a slow one must hold training back in the end.
_MOST_QUEUED = 100


class _Queues:
    def __init__(self) -> None:
        self.waiting: collections.deque[tuple[Callable[[], object], bool]] = collections.deque()
        self.queued: collections.deque[Future[object]] = collections.deque()
        self.background = ThreadPoolExecutor(
            1, "xla-closures", _C.set_current_index, (_C.current_index(),)
        )


_by_device: dict[int, _Queues] = collections.defaultdict(_Queues)


def add_step_closure(
    closure: Callable[..., object], args: Iterable[Any] = (), run_async: bool = False
) -> None:
    """Runs `closure(*args)` after the next sync, on a background thread if `run_async`."""
    _by_device[_C.current_index()].waiting.append((functools.partial(closure, *args), run_async))


def run_waiting() -> None:
    own = _by_device[_C.current_index()]
    if not own.waiting:
        return
    # A closure may add another, which waits for the next sync, or may itself sync.
    due = collections.deque(own.waiting)
    own.waiting.clear()
    try:
        while due:
            collect_background(leave=_MOST_QUEUED)
            closure, run_async = due.popleft()
            if run_async:
                own.queued.append(own.background.submit(closure))
            else:
                closure()
    finally:
        own.waiting.extendleft(reversed(due))


def collect_background(leave: int = 0) -> None:
    """Waits until at most `leave` closures are unfinished, and raises the first that failed."""
    queued = _by_device[_C.current_index()].queued
    while queued and (len(queued) > leave or queued[0].done()):
        if error := queued.popleft().exception():
            raise RuntimeError(f"an asynchronous step closure failed: {error!r}") from error


def forget() -> None:
    _by_device.pop(_C.current_index(), None)


os.register_at_fork(after_in_child=_by_device.clear)
