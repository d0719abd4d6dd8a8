"""`torch_xla.explain`."""

import bisect
import collections
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_xla._diagnosis import listener
from torch_xla._extension import _C


@dataclasses.dataclass(frozen=True)
class Cut:
    cause: str
    line: str
    program: int
    ops: int
    # If the program had to be compiled, how it differs from the nearest earlier one.
    compiled_because: str | None


@dataclasses.dataclass(frozen=True)
class Occurrence:
    # An op's name, or a shape.
    what: str
    line: str


@dataclasses.dataclass(frozen=True)
class Collective:
    """One that the partitioner has added. In a loop it runs once for each pass."""

    kind: str
    # Of its result, on each device.
    bytes: int
    line: str
    program: int


class _Lines:
    """Finds the line that recorded a node. That of a gradient is its op's in the forward pass."""

    def __init__(self) -> None:
        self._ends: list[int] = []
        self._lines: list[str] = []
        self._by_autograd_number: dict[int, str] = {}

    def note(self, end: int, line: str) -> None:
        if (node := torch._C._current_autograd_node()) is None:
            self._by_autograd_number.setdefault(torch._C._autograd._get_sequence_nr() - 1, line)
        elif forward := self._by_autograd_number.get(node._sequence_nr()):
            line = f"{forward}, in its backward pass"
        self._ends.append(end)
        self._lines.append(line)

    def find(self, birth: int) -> str | None:
        place = bisect.bisect_right(self._ends, birth)
        return self._lines[place] if birth and place < len(self._lines) else None


def _counted(count: int, plural: str) -> str:
    return f"{count} {plural[:-1] if count == 1 else plural}"


@dataclasses.dataclass
class Report:
    cuts: list[Cut] = dataclasses.field(default_factory=list)
    fallbacks: list[Occurrence] = dataclasses.field(default_factory=list)
    uploads: list[Occurrence] = dataclasses.field(default_factory=list)
    downloads: list[Occurrence] = dataclasses.field(default_factory=list)
    collectives: list[Collective] = dataclasses.field(default_factory=list)

    @property
    def compiles(self) -> list[Cut]:
        return [cut for cut in self.cuts if cut.compiled_because is not None]

    def __str__(self) -> str:
        names: tuple[str, ...] = ("cuts", "compiles", "fallbacks", "uploads", "downloads")
        names += ("collectives",) * bool(self.collectives)
        totals = ", ".join(_counted(len(getattr(self, name)), name) for name in names)
        entries = [
            f"{cut.line}: cut by {cut.cause}: program {cut.program}, {_counted(cut.ops, 'ops')}"
            + (f", compiled because {cut.compiled_because}" if cut.compiled_because else "")
            for cut in self.cuts
        ]
        entries += [f"{each.line}: {each.what} ran on the CPU" for each in self.fallbacks]
        entries += [f"{each.line}: uploaded {each.what}" for each in self.uploads]
        entries += [f"{each.line}: downloaded {each.what}" for each in self.downloads]
        entries += [
            f"{each.line}: the partitioner added {each.kind} of {_counted(each.bytes, 'bytes')}"
            for each in sorted(self.collectives, key=lambda each: -each.bytes)
        ]
        repeats = collections.Counter(entries).items()
        lines = (f"  {entry}" + f" ({count} times)" * (count > 1) for entry, count in repeats)
        return "\n".join([f"torch_xla.explain: {totals}", *lines])


@contextlib.contextmanager
def explain(
    stablehlo: str | os.PathLike[str] | None = None, quiet: bool = False
) -> Iterator[Report]:
    """Reports each cut, compile, fallback and transfer that this thread causes within the block.

    In SPMD mode it also lists the collectives that the partitioner has added, the largest first.
    The report is printed to stderr at the end, unless `quiet`. With `stablehlo`, that folder gets
    the text of each program. The block itself cuts nothing, so include the step's `sync()`.
    """
    report, written, lines = Report(), set(), _Lines()
    if stablehlo is not None:
        Path(stablehlo).mkdir(parents=True, exist_ok=True)

    def observe(event: _C.Event, file: str, number: int) -> None:
        line, kinds = f"{file}:{number}", _C.EventKind
        if event.kind == kinds.OP:
            lines.note(event.birth, line)
            return
        if event.kind == kinds.COLLECTIVE:
            line = lines.find(event.birth) or line
            report.collectives.append(Collective(event.detail, event.bytes, line, event.program))
            return
        if event.kind != kinds.CUT:
            lists = {kinds.FALLBACK: report.fallbacks, kinds.UPLOAD: report.uploads}
            lists.get(event.kind, report.downloads).append(Occurrence(event.detail, line))
            return
        because = _C.describe_difference(event.program) if event.is_new else None
        report.cuts.append(Cut(event.detail, line, event.program, event.ops, because))
        if stablehlo is not None and event.program not in written:
            written.add(event.program)
            Path(stablehlo, f"program_{event.program}.mlir").write_text(_C.stablehlo(event.program))

    listener.observers().append(observe)
    _C.add_explainers(1)
    try:
        yield report
    finally:
        _C.add_explainers(-1)
        listener.observers().remove(observe)
        if not quiet:
            print(report, file=sys.stderr)
