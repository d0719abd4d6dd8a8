"""Eager mode, in which every op runs as a program of its own. It is for debugging."""

import contextlib

from torch_xla._execution import steps
from torch_xla._extension import _C

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]


def eager_mode(enable: bool) -> None:
    _C.set_mode(_C.Mode.EAGER if enable else _C.Mode.LAZY)


def is_eager_mode() -> bool:
    return _C.mode() == _C.Mode.EAGER


def eager_mode_context(enable: bool) -> contextlib.AbstractContextManager[None]:
    return steps.in_mode(_C.Mode.EAGER if enable else _C.Mode.LAZY)
