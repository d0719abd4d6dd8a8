"""Upstream's launchers for tests: one returns the ranks' results, and one starts threads."""

import functools
import pickle
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from torch_xla._job import launch
from torch_xla._training import transfers
from torch_xla.distributed import xla_multiprocessing

_Result = TypeVar("_Result")


def run_multiprocess(
    fn: Callable[..., _Result], *args: Any, start_method: str = "spawn", **kwargs: Any
) -> dict[int, _Result]:
    """Calls `fn(*args, **kwargs)` on each rank. Returns the results by ordinal, on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        call = functools.partial(fn, *args, **kwargs)
        xla_multiprocessing.spawn(_keep_result, (call, Path(folder)), start_method=start_method)
        results = {
            int(path.name): pickle.loads(path.read_bytes()) for path in Path(folder).iterdir()
        }
    return dict(sorted(results.items()))


def spawn_threads(fn: Callable[..., object], args: Iterable[Any] = ()) -> None:
    """Calls `fn(ordinal, *args)` on a thread for each device, thread i on xla:i."""
    launch.start_threads(fn, tuple(args))


def _keep_result(ordinal: int, call: Callable[[], object], folder: Path) -> None:
    (folder / str(ordinal)).write_bytes(pickle.dumps(transfers._maybe_convert_to_cpu(call())))
