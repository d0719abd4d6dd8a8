"""Keeps what pretended GPUs are asked to do."""

import collections
import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator

from torch_xla._diagnosis import listener
from torch_xla._extension import _C

_STEPS_TO_SETTLE = 4


class Stop(BaseException):
    """Ends the script, past its own handlers of errors."""


@dataclasses.dataclass
class Program:
    number: int
    stablehlo: str
    line: str
    cause: str
    difference: str
    # The step of each run.
    steps: list[int] = dataclasses.field(default_factory=list)
    # What the GPU's compiler has made of it, if it has.
    hlo: str = ""

    @property
    def is_partitioned(self) -> bool:
        return "\n// partitioned" in self.stablehlo


@dataclasses.dataclass
class Recording:
    most_steps: int = sys.maxsize
    stops_when_settled: bool = False
    programs: dict[int, Program] = dataclasses.field(default_factory=dict)
    # How often each op left the device at each line.
    fallbacks: collections.Counter[tuple[str, str]] = dataclasses.field(
        default_factory=collections.Counter
    )
    ending: str = "the script ended"

    def steps_with_work(self) -> list[int]:
        return sorted({step for each in self.programs.values() for step in each.steps})

    def hear(self, event: _C.Event, file: str, number: int) -> None:
        line = f"{file}:{number}"
        if event.kind == _C.EventKind.FALLBACK:
            self.fallbacks[event.detail, line] += 1
        if event.kind != _C.EventKind.CUT:
            return
        if event.program not in self.programs:
            text, difference = _C.stablehlo(event.program), _C.describe_difference(event.program)
            self.programs[event.program] = Program(
                event.program, text, line, event.detail, difference
            )
        self.programs[event.program].steps.append(event.step)
        if self.stops_when_settled and self.has_settled():
            raise Stop(f"no new program came for {_STEPS_TO_SETTLE} steps")
        if len(self.steps_with_work()) > self.most_steps:
            raise Stop(f"the limit of {self.most_steps} steps was reached")

    def has_settled(self) -> bool:
        """A loop that only prepares the data or the weights multiplies no matrices."""
        last_new = max((each.steps[0] for each in self.programs.values()), default=0)
        heavy = (
            x for x in self.programs.values() if re.search("dot_gen|convol|cudnn", x.stablehlo)
        )
        later = {step for each in heavy for step in each.steps if step > last_new}
        return len(later) >= _STEPS_TO_SETTLE


@contextlib.contextmanager
def into(recording: Recording) -> Iterator[Recording]:
    listener.observers().append(recording.hear)
    _C.add_explainers(1)
    try:
        yield recording
    except Stop as stop:
        recording.ending = str(stop)
    finally:
        _C.add_explainers(-1)
        listener.observers().remove(recording.hear)
