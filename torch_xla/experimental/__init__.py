"""Eager mode, in which every op runs as a program of its own. It is for debugging."""

import contextlib

from torch_xla import _steps
from torch_xla._extension import core

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]


def eager_mode(enable: bool) -> None:
    core.set_mode(core.Mode.EAGER if enable else core.Mode.LAZY)


def is_eager_mode() -> bool:
    return core.mode() == core.Mode.EAGER


def eager_mode_context(enable: bool) -> contextlib.AbstractContextManager[None]:
    return _steps.in_mode(core.Mode.EAGER if enable else core.Mode.LAZY)
