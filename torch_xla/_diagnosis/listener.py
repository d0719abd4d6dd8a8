"""Warns once of a line that makes steps slow, and tells `explain` what the runtime does."""

import collections
import dataclasses
import os
import sysconfig
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from torch_xla._diagnosis import PerformanceWarning
from torch_xla._extension import _C

# Warm-up, an odd last batch and an evaluation stay below this.
_MOST_COMPILES_AT_A_LINE = 5
_MOST_STEPS_CUT_BY_A_READ = 10
# A loop may sync more than once a step.
_LONGEST_GAP = 3
# Fewer ops than this only finish off a value, such as by scaling it for the log.
_FEWEST_OPS_OF_A_STEP = 3


@dataclasses.dataclass
class _Line:
    compiles: int = 0
    steps_cut: int = 0
    last_step: int = -1


Observer = Callable[[_C.Event, str, int], None]

_lines: dict[tuple[str, int, int], _Line] = collections.defaultdict(_Line)
_warned: set[object] = set()
_this_thread = threading.local()


def observers() -> list[Observer]:
    """Those that hear of the calling thread's events."""
    found: list[Observer] = vars(_this_thread).setdefault("observers", [])
    return found


def _warn_once(topic: object, message: Callable[[], str], file: str, line: int) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn_explicit(message(), PerformanceWarning, file, line, module=Path(file).stem)


def _remedy_for(difference: str) -> str:
    if difference.startswith("input") or " gave " in difference:
        return "Pad the data to a few fixed shapes, or drop the last batch."
    if "a number in" in difference:
        return "Keep that number fixed, or pass it as a tensor."
    if "still in use" in difference:
        return "Keep the same tensors from each step, such as by logging in a step closure."
    return "Run the same ops in each step, and end each with torch_xla.sync()."


def _on_compile(event: _C.Event, file: str, line: int) -> None:
    seen = _lines[file, line, _C.current_index()]
    seen.compiles += 1

    def message() -> str:
        difference = _C.describe_difference(event.program)
        return (
            f"this line has compiled {seen.compiles} different programs. Against the nearest "
            f"earlier one, {difference}. {_remedy_for(difference)}"
        )

    if seen.compiles > _MOST_COMPILES_AT_A_LINE:
        _warn_once(("compiles", file, line), message, file, line)


def _on_read(event: _C.Event, file: str, line: int) -> None:
    seen = _lines[file, line, _C.current_index()]
    if event.step != seen.last_step:
        is_in_a_run = event.step - seen.last_step <= _LONGEST_GAP
        seen.steps_cut, seen.last_step = seen.steps_cut + 1 if is_in_a_run else 1, event.step
    if seen.steps_cut > _MOST_STEPS_CUT_BY_A_READ:
        message = (
            f"this line reads a value on the host, and so has cut each of the last "
            f"{seen.steps_cut} steps in two and waited for the device. Compute it before "
            "torch_xla.sync() and read it after, or in xm.add_step_closure."
        )
        _warn_once(("reads", file, line), lambda: message, file, line)


def _on_fallback(event: _C.Event, file: str, line: int) -> None:
    if event.warning:
        message = (
            f"{event.warning}, so it runs on the CPU, which waits for the device and splits the "
            "step. Move it out of the step, or set LOCKSTEP_FALLBACK=allow to silence this."
        )
        _warn_once(event.detail, lambda: message, file, line)


def _hear(event: _C.Event, file: str, line: int) -> None:
    for observer in observers():
        observer(event, file, line)
    if event.kind == _C.EventKind.FALLBACK:
        _on_fallback(event, file, line)
    # Eager mode is meant to compile each op.
    if event.is_new and event.detail != "eager mode":
        _on_compile(event, file, line)
    if event.detail == _C.READ and event.ops >= _FEWEST_OPS_OF_A_STEP:
        _on_read(event, file, line)


def register() -> None:
    """The user's line is the innermost that is in no installed package, nor in Python's library."""
    folders = [Path(__file__).parents[1], Path(torch.__file__).parent]
    folders += [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    _C.listen(_hear, [*(f"{folder}{os.sep}" for folder in folders), "<frozen ", "<eval_with_key>"])
