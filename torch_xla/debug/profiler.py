"""Named spans, which appear in `torch.profiler`'s traces."""

import warnings
from typing import Any

from torch.profiler import record_function

from torch_xla import _steps


class Trace(record_function):
    def __init__(self, name: str, **_: object) -> None:
        super().__init__(name)


class StepTrace(Trace):
    """A span that ends with a sync."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            if error is None:
                _steps.sync()
        finally:
            super().__exit__(kind, error, traceback)


def start_server(port: int, only_on_master: bool = True) -> None:
    warnings.warn(f"no profiler listens on port {port}; use torch.profiler", stacklevel=2)
