"""Trains each workload on the CUDA plugin and on torch's own CUDA, and prints the step ratios."""

from __future__ import annotations

import argparse
import os
import statistics

import compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", default="cuda", help="eager's device")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", choices=compare.STEPS, default=[*compare.STEPS])
    args = parser.parse_args()
    # One core for the host would hold back the compiler and the launch thread.
    cores = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    print("| Workload | eager, ms | Lockstep, ms | Ratio |\n|---|---|---|---|")
    for name in args.only:
        programs = [
            compare.trainer(name, engine, f"--device={args.reference}", ranks=1, **cores)
            for engine in ("xla", "eager")
        ]
        pairs = []
        for _ in range(args.rounds):
            # Not in turns: a GPU may admit only one process.
            runs = [compare.run_alone(program) for program in programs]
            compare.check_agreement(name, *runs)
            ours, eager = (run["step_ms"] for run in runs)
            pairs.append((eager, ours, ours / eager))
        medians = (f"{statistics.median(column):.2f}" for column in zip(*pairs, strict=True))
        print(f"| {name} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
