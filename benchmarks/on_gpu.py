"""What half an hour with a GPU should find out, most valuable first. See `make test-gpu`.

Each part stops at its limit. The status is 1 if any has found a fault.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import compare

HERE = Path(__file__).parent
# One core for the host would hold back the compiler and the launch thread.
CORES = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
LARGE_JOBS = ("llama-wide", "resnet50", "bert-base")
# As people train on a GPU, and then in float32.
WORKLOADS = [("gpt", "--bf16"), ("resnet", "--bf16"), ("mlp",), ("gpt",), ("resnet",), ("moco",)]


class Part:
    def __init__(self, reference: str, minutes: float) -> None:
        self.reference, self.end, self.is_right = reference, time.monotonic() + 60 * minutes, True

    def run(self, label: str, command: list[str], folder: Path = HERE) -> str | None:
        """Returns what it printed, or None after saying why it gave nothing."""
        try:
            seconds, variables = max(self.end - time.monotonic(), 0), os.environ | CORES
            done = subprocess.run(
                command, cwd=folder, env=variables, capture_output=True, text=True, timeout=seconds
            )
        except subprocess.TimeoutExpired as late:
            print((late.stdout or b"").decode(), f"{label}: out of time", sep="", flush=True)
            return None
        if done.returncode:
            self.is_right = False
            print(done.stdout, done.stderr[-3000:], f"{label}: FAILED", sep="", flush=True)
            return None
        return done.stdout

    def checks(self) -> Iterator[str]:
        script = HERE.parent / "tests/gpu_programs/first_contact.py"
        yield self.run("checks", [sys.executable, str(script), self.reference]) or ""

    def jobs(self) -> Iterator[str]:
        yield "| Job | eager, ms | Lockstep, ms | Ratio | Right |\n|---|---|---|---|---|"
        yield from self.library_jobs(LARGE_JOBS)
        yield from self.workloads()
        yield from self.library_jobs(compare.LIBRARY_JOBS)

    def workloads(self) -> Iterator[str]:
        for name, *options in WORKLOADS:
            label = " ".join([name, *options])
            options += [f"--device={self.reference}", "--unpinned"]
            # Not in turns: a GPU may admit only one process.
            commands = (compare.trainer(name, each, *options).command for each in ("eager", "xla"))
            eager, ours = (self.run(label, command) for command in commands)
            if eager and ours:
                yield self.row_of_workload(
                    label, *(json.loads(x.splitlines()[-1]) for x in (eager, ours))
                )

    def library_jobs(self, names: tuple[str, ...]) -> Iterator[str]:
        for name in names:
            script = str(HERE / "library_models.py")
            if output := self.run(
                name, [sys.executable, script, name, f"--device={self.reference}"]
            ):
                result = json.loads(output.splitlines()[-1])
                yield self.row(name, result["eager_ms"], result["steady"], result["right"])

    def row_of_workload(self, label: str, eager: compare.Result, ours: compare.Result) -> str:
        tolerance = 3e-2 if ours["bf16"] else 1e-3
        pairs = zip(ours["losses"], eager["losses"], strict=True)
        is_right = all(abs(a - b) <= tolerance * abs(b) for a, b in pairs) and not ours["fallbacks"]
        return self.row(label, eager["step_ms"], ours["step_ms"] / eager["step_ms"], is_right)

    def row(self, label: str, eager_ms: float, ratio: float, is_right: bool) -> str:
        self.is_right &= is_right
        return f"| {label} | {eager_ms:.2f} | {eager_ms * ratio:.2f} | {ratio:.2f} | {is_right} |"

    def ops(self) -> Iterator[str]:
        minutes = (self.end - time.monotonic()) / 60
        # Against the CPU's eager, from which the differences that are allowed are known.
        command = [sys.executable, "-m", "opinfo", "--samples=4", f"--minutes={0.8 * minutes}"]
        yield self.run("ops", command, HERE.parent / "tests") or ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["checks", "jobs", "ops"])
    parser.add_argument("--reference", default="cuda", help="eager's device")
    parser.add_argument("--minutes", type=float, default=8, help="for each part")
    args = parser.parse_args()
    is_right = True
    for name in args.parts:
        part = Part(args.reference, args.minutes)
        for text in getattr(part, name)():
            print(text, flush=True)
        is_right &= part.is_right
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
