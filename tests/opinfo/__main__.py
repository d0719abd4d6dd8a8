"""Runs the whole database. With no selection, it rewrites the figures in docs/ops.md."""

import argparse
import concurrent.futures
import multiprocessing
import os
import random
import re
import sys
import time
from pathlib import Path

import torch_xla
from opinfo import checks, exceptions, report, worker


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", default="", help="a regular expression for the ops' names")
    parser.add_argument("--checks", nargs="+", choices=checks.CHECKS, default=list(checks.CHECKS))
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="the most for each check")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--verbose", action="store_true", help="also list the fallbacks")
    parser.add_argument("--reference", default="cpu", help="eager's device")
    parser.add_argument("--minutes", type=float, help="tries ops in a shuffled order for so long")
    parser.add_argument("--sharded", type=int, metavar="SEED", help="splits inputs and results")
    args = parser.parse_args()
    if args.sharded is not None:
        os.environ["XLA_USE_SPMD"] = "1"
        os.environ.setdefault("CPU_NUM_DEVICES", "4")

    comparable = [name for name in checks.OPS if name not in exceptions.NOT_COMPARABLE]
    names = [name for name in comparable if re.search(args.ops, name)]
    if args.minutes:
        random.Random(0).shuffle(names)
    options = args.checks, args.samples, time.monotonic() + 60 * (args.minutes or float("inf"))
    results, surprises = {}, 0
    # The database starts CUDA as it is imported, and a fork could not use that.
    context = multiprocessing.get_context("spawn" if checks.torch.cuda.is_available() else "fork")
    setup = worker.prepare, (args.reference, args.sharded)
    with concurrent.futures.ProcessPoolExecutor(args.jobs, context, *setup) as pool:
        jobs = {name: pool.submit(worker.outcomes_of, name, *options) for name in names}
        for name, job in jobs.items():
            results[name] = job.result()
            for check, (verdict, detail) in results[name].items():
                is_surprise = verdict == "wrong" and not exceptions.known_failure(name, check)
                surprises += is_surprise
                if is_surprise or (args.verbose and verdict != "lowered"):
                    print(f"{name} [{check}] {verdict}: {detail}", flush=True)
    print(report.summary(results))
    is_usual = (
        torch_xla.runtime.device_type() == "CPU" and os.environ.get("LOCKSTEP_HOST_KERNELS") != "0"
    )
    is_whole = (names, args.checks, args.samples) == (comparable, list(checks.CHECKS), sys.maxsize)
    if is_usual and is_whole and args.sharded is None:
        report.rewrite(Path(__file__).parents[2] / "docs" / "ops.md", results)
    return 1 if surprises else 0


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.exit(main())
