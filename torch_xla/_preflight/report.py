"""Words for what was recorded and compiled."""

import collections
import math
import re
from collections.abc import Iterator, Sequence

from torch_xla._preflight.compiler import Compiled
from torch_xla._preflight.recording import Program, Recording

# Its kind, and the dims and the bits of its operand.
_COLLECTIVE = re.compile(
    r'"stablehlo\.(all_reduce|all_gather|reduce_scatter|all_to_all|collective_permute)".*?'
    r"(?:replica_groups|source_target_pairs)[^\n]*?\} : \(tensor<((?:\d+x)*)[a-z]+(\d+)>",
    re.DOTALL,
)
# The same in XLA's own text: its result and its kind. One that runs beside other work has a start
# too.
_ADDED = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)


def size(count: int) -> str:
    for unit, name in (10**9, "GB"), (10**6, "MB"), (10**3, "kB"):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} B"


def _bytes_of(array: tuple[str, str]) -> int:
    bits, dims = array
    return math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) // 8


def collectives_of(programs: Sequence[Program]) -> str:
    sent = collections.defaultdict(list)
    for program in programs:
        for kind, dims, bits in _COLLECTIVE.findall(program.stablehlo):
            sent[kind].append(math.prod(map(int, dims.split("x")[:-1])) * int(bits) // 8)
        for result, kind in _ADDED.findall(program.hlo if program.is_partitioned else ""):
            arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
            sent[kind.replace("-", "_")].append(sum(map(_bytes_of, arrays)))
    return ", ".join(f"{len(each)} {kind} of {size(sum(each))}" for kind, each in sent.items())


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def on_program(program: Program, outcome: Compiled | str | None, held_bytes: int) -> Iterator[str]:
    runs = _times(len(program.steps))
    yield f"Program {program.number}, cut by {program.cause} at {program.line}, ran {runs}"
    if program.number > 1 and program.difference:
        yield f"  new because {program.difference}"
    if isinstance(outcome, Compiled):
        peak, temporaries = held_bytes + outcome.needed_bytes, outcome.temporaries
        yield f"  compiles; peak {size(peak)}, of which {size(temporaries)} are temporaries"
    elif outcome:
        yield f"  DOES NOT COMPILE: {outcome}"
    if collectives := collectives_of([program]):
        yield f"  collectives: {collectives}"


def on_steps(recording: Recording) -> Iterator[str]:
    steps = recording.steps_with_work()
    # The last may have been cut short.
    typical = steps[-2] if len(steps) > 1 else steps[-1]
    runs = [x for x in recording.programs.values() for step in x.steps if step == typical]
    verdict = "" if recording.has_settled() else ", and more may come"
    yield f"Programs: {len(recording.programs)} in all{verdict}; a step runs {len(runs)}"
    are_known = all(each.hlo or not each.is_partitioned for each in runs)
    yield f"Collectives in a step: {collectives_of(runs) or ('none' if are_known else 'unknown')}"
    yield f"Fallbacks to the CPU: {len(recording.fallbacks) or 'none'}"
    for (op, line), count in recording.fallbacks.items():
        yield f"  {op} at {line}, {_times(count)}"
