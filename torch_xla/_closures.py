"""Callbacks that wait for the next sync, so that logging does not split a step."""

import collections
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# Each queued closure keeps its tensors alive, so a slow one must hold training back in the end.
_MOST_QUEUED = 100

_waiting: collections.deque[tuple[Callable[[], object], bool]] = collections.deque()
_queued: collections.deque[Future[object]] = collections.deque()


@functools.cache
def _background() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "xla-closures")


def add_step_closure(
    closure: Callable[..., object], args: Iterable[Any] = (), run_async: bool = False
) -> None:
    """Runs `closure(*args)` after the next sync, on a background thread if `run_async`."""
    _waiting.append((functools.partial(closure, *args), run_async))


def run_waiting() -> None:
    # A closure may add another, which waits for the next sync, or may itself sync.
    due = collections.deque(_waiting)
    _waiting.clear()
    try:
        while due:
            collect_background(leave=_MOST_QUEUED)
            closure, run_async = due.popleft()
            if run_async:
                _queued.append(_background().submit(closure))
            else:
                closure()
    finally:
        _waiting.extendleft(reversed(due))


def collect_background(leave: int = 0) -> None:
    """Waits until at most `leave` closures are unfinished, and raises the first that failed."""
    while _queued and (len(_queued) > leave or _queued[0].done()):
        if error := _queued.popleft().exception():
            raise RuntimeError(f"an asynchronous step closure failed: {error!r}") from error


def _forget_in_child() -> None:
    _waiting.clear()
    _queued.clear()
    _background.cache_clear()


os.register_at_fork(after_in_child=_forget_in_child)
