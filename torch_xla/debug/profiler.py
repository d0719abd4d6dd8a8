"""Named spans, which appear in `torch.profiler`'s traces, and upstream's ways to take one."""

import functools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch.profiler import record_function

from torch_xla._compatibility import absent
from torch_xla._diagnosis import traces
from torch_xla._diagnosis.traces import start_trace, stop_trace, trace, trace_detached
from torch_xla._execution import steps

__all__ = [
    "StepTrace", "Trace", "merge_traces", "start_server", "start_trace", "stop_trace", "trace",
    "trace_detached", "trace_me",
]  # fmt: skip
__getattr__ = absent.refusing(
    __name__, {"get_tracer_marked_step set_tracer_marked_step": "Leave it out: a sync is harmless."}
)


class Trace(record_function):
    def __init__(self, name: str, **_: object) -> None:
        super().__init__(name)


class StepTrace(Trace):
    """A span that ends with a sync."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            if error is None:
                steps.sync()
        finally:
            super().__exit__(kind, error, traceback)


def trace_me(scope: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_span(*args: Any, **kwargs: Any) -> Any:
            with Trace(scope):
                return function(*args, **kwargs)

        return in_span

    return decorate


def merge_traces(paths: Iterable[str | os.PathLike[str]], merged: str | os.PathLike[str]) -> None:
    """Joins the files that the ranks' `export_chrome_trace` wrote, given in order of rank."""
    events: list[dict[str, Any]] = []
    origin = None
    for rank, path in enumerate(paths):
        try:
            trace = json.loads(Path(path).read_bytes())
            base = trace.get("baseTimeNanoseconds", 0)
            origin = base if origin is None else origin
            # Processes on different hosts may have the same id.
            events += [
                event | {"pid": rank, "ts": event["ts"] + (base - origin) / 1000}
                for event in trace["traceEvents"]
                if isinstance(event.get("pid"), int) and event.get("ph") in ("X", "i", "C")
            ]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"merge_traces: {path} is not a Chrome trace ({error!r})") from error
        events.append(
            {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        )
    Path(merged).write_text(json.dumps({"traceEvents": events}))


def start_server(port: int, only_on_master: bool = True) -> int:
    """Nothing listens. The port names this process for its own `trace` and `trace_detached`."""
    traces.own_ports.add(port)
    return port
