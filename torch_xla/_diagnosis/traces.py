"""Traces by `torch.profiler`, written where TensorBoard and Perfetto look for them.

It hears only the thread that starts it, so a timed trace begins and ends in the steps' closures.
"""

import atexit
import concurrent.futures
import os
import socket
import threading
import time
from pathlib import Path

import torch

from torch_xla._device import ranks
from torch_xla._execution import closures
from torch_xla._extension import _C

_Path = str | os.PathLike[str]

_running: list[tuple[torch.profiler.profile, Path]] = []
own_ports: set[int] = set()


def start_trace(log_dir: _Path) -> None:
    if _running:
        raise RuntimeError("start_trace: a trace is already running; call stop_trace first")
    if "://" in str(log_dir):
        raise ValueError(f"start_trace: {log_dir} is a URL, but must be a folder of this machine")
    folder = Path(log_dir).expanduser() / "plugins" / "profile" / time.strftime("%Y_%m_%d_%H_%M_%S")
    folder.mkdir(parents=True, exist_ok=True)
    recording = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    recording.start()
    _running.append((recording, folder / f"{socket.gethostname()}-{ranks.rank()}.trace.json.gz"))
    atexit.register(stop_trace)


def stop_trace() -> None:
    if not _running:
        raise RuntimeError("stop_trace: no trace is running; call start_trace first")
    atexit.unregister(stop_trace)
    recording, path = _running.pop()
    _C.wait_until_idle()
    recording.stop()
    recording.export_chrome_trace(str(path))


def trace_detached(
    service_addr: str, logdir: _Path, duration_ms: int = 1000, *_: object, **__: object
) -> concurrent.futures.Future[None]:
    """From the next sync to the first one after `duration_ms`, or to the exit."""
    if service_addr.rpartition(":")[2] not in map(str, own_ports):
        raise NotImplementedError(
            f"Lockstep has no profiler server at {service_addr}. Trace from the training process, "
            "after its start_server, or with start_trace and stop_trace."
        )
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def stop_after(deadline: float) -> None:
        if time.monotonic() < deadline:
            closures.add_step_closure(stop_after, (deadline,))
            return
        stop_trace()
        outcome.set_result(None)

    def start() -> None:
        start_trace(logdir)
        closures.add_step_closure(stop_after, (time.monotonic() + duration_ms / 1000,))

    closures.add_step_closure(start)
    return outcome


def trace(
    service_addr: str,
    logdir: _Path,
    duration_ms: int = 1000,
    *args: object,
    timeout_s: int = 120,
    **kwargs: object,
) -> None:
    """For another thread than the one that trains. It waits for the trace."""
    if threading.current_thread() is threading.main_thread() and own_ports:
        raise RuntimeError("trace would wait for this thread's own steps; use trace_detached")
    trace_detached(service_addr, logdir, duration_ms).result(timeout_s + duration_ms / 1000)
