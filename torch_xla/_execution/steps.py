"""Where a program is cut: `sync`, compiled regions and eager mode."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, TypeVar, overload

from torch_xla._execution import closures
from torch_xla._extension import _C

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _cut(wait: bool = False) -> int:
    program = _C.sync()
    if wait or _C.sync_waits():
        _C.wait_until_idle()
    closures.run_waiting()
    return program


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """Queues all pending work as one program, then runs the step closures. Not a barrier."""
    _cut(wait)


@contextlib.contextmanager
def in_mode(mode: _C.Mode) -> Iterator[None]:
    before = _C.mode()
    _C.set_mode(mode)
    try:
        yield
    finally:
        _C.set_mode(before)


# By device, the mode to return to for each region that has been entered.
_entered: dict[int, list[_C.Mode]] = collections.defaultdict(list)

_programs_of: weakref.WeakKeyDictionary[Callable[..., Any], set[int]] = weakref.WeakKeyDictionary()


class Region(contextlib.ContextDecorator):
    """Code that is recorded as one program. A region within another is part of that one."""

    def __init__(self, full_graph: bool, name: str | None, most_programs: int | None) -> None:
        if most_programs is not None and most_programs < 1:
            raise ValueError(f"max_different_graphs must be at least 1, but is {most_programs}")
        self._full_graph = full_graph
        self._name = name
        self._most_programs = most_programs
        self._programs: set[int] = set()

    def count_programs_of(self, function: Callable[..., Any]) -> None:
        """Code that wraps it anew at each step is then stopped too."""
        with contextlib.suppress(TypeError):  # Not every callable has weak references.
            self._programs = _programs_of.setdefault(function, self._programs)

    @property
    def _outer_modes(self) -> list[_C.Mode]:
        return _entered[_C.current_index()]

    def __enter__(self) -> None:
        if not self._outer_modes:
            _cut()
        self._outer_modes.append(_C.mode())
        whole = self._full_graph or _C.mode() == _C.Mode.WHOLE_GRAPH
        _C.set_mode(_C.Mode.WHOLE_GRAPH if whole else _C.Mode.ONE_STEP)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _C.set_mode(self._outer_modes.pop())
        if self._outer_modes or isinstance(error, KeyboardInterrupt):
            return
        program = _cut()
        if program and self._most_programs and not error:
            self._programs.add(program)
            if len(self._programs) > self._most_programs:
                self._programs.remove(program)
                raise RuntimeError(
                    f"{self._name or 'the compiled region'} has recorded more different graphs "
                    f"than max_different_graphs={self._most_programs} allows. Look for shapes or "
                    "branches that change from call to call."
                )


@overload
def compile(
    f: _Function,
    full_graph: bool = ...,
    name: str | None = ...,
    max_different_graphs: int | None = ...,
) -> _Function: ...
@overload
def compile(
    f: None = ...,
    full_graph: bool = ...,
    name: str | None = ...,
    max_different_graphs: int | None = ...,
) -> Region: ...
def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
) -> Callable[..., Any]:
    """Wraps, decorates or encloses code that is cut on entry and exit and is lazy in between.

    With `full_graph`, anything that would cut in between is an error.
    """
    region = Region(full_graph, name or getattr(f, "__name__", None), max_different_graphs)
    if f is None:
        return region
    if max_different_graphs:
        region.count_programs_of(getattr(f, "__func__", f))
    return region(f)


def step() -> Region:
    """The same as `compile()`."""
    return compile()
