"""Puts the runtime's spans into `torch.profiler`'s traces.

The profiler hears only threads that it started on, and has no hook for its own start and end.
"""

import functools
from typing import Any

from torch.autograd import profiler

from torch_xla._extension import _C


def apply() -> None:
    names = vars(profiler)
    enable, disable = names["_enable_profiler"], names["_disable_profiler"]

    @functools.wraps(enable)
    def enable_with_spans(*args: Any, **kwargs: Any) -> None:
        enable(*args, **kwargs)
        _C.keep_spans()

    @functools.wraps(disable)
    def disable_with_spans() -> Any:
        _C.hand_spans_to_profiler()
        return disable()

    names.update(_enable_profiler=enable_with_spans, _disable_profiler=disable_with_spans)
