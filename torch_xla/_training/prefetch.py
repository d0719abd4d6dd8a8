"""Fetches a loader's batches on a thread, while the loop works on earlier ones."""

import queue
import threading
import weakref
from collections.abc import Iterator
from typing import Any


class Prefetcher:
    """Yields what `batches` yields and raises what it raises, in order. Dropping it ends the
    thread."""

    def __init__(self, batches: Iterator[Any], size: int) -> None:
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._room = threading.Semaphore(size)
        stop = threading.Event()
        # The thread must not refer to this object, or that would never be dropped.
        arguments = batches, self._ready, self._room, stop
        thread = threading.Thread(target=_fetch, args=arguments, name="xla-loader", daemon=True)
        thread.start()
        self._close = weakref.finalize(self, _end, thread, self._room, stop)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._close.alive:
            raise StopIteration
        batch, error = self._ready.get()
        self._room.release()
        if error is None:
            return batch
        self._close()
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame.


def _fetch(
    batches: Iterator[Any],
    ready: "queue.SimpleQueue[tuple[Any, BaseException | None]]",
    room: threading.Semaphore,
    stop: threading.Event,
) -> None:
    try:
        while room.acquire() and not stop.is_set():
            ready.put((next(batches), None))
    except BaseException as error:
        ready.put((None, error))


def _end(thread: threading.Thread, room: threading.Semaphore, stop: threading.Event) -> None:
    stop.set()
    room.release()
    # The next pass may reuse the loader's workers, so a fetch in progress should end first. One
    # that is stuck must not hang the loop or the exit.
    if thread is not threading.current_thread():
        thread.join(timeout=5)
