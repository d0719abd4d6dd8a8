"""Runs the engines side by side, several times over, and prints Lockstep's ratios to its peers.

Each ratio is the median over the rounds of the ratio within a round, where the engines take turns
at their training steps.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import report
from harness import STEADY_JOBS, WORKLOADS, Result
from turns import TURNS, Program, run_in_turns

HERE = Path(__file__).parent
STEPS = dict.fromkeys(WORKLOADS + STEADY_JOBS, TURNS) | {"mlp": 10 * TURNS}
TWO_CORES = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC"), "2")
COMPILED = {"LOCKSTEP_COMPILE": "always"}
LIBRARY_JOBS = (*STEADY_JOBS, "llama-ragged", "llama-generate")
# What Lockstep asks of malloc.
KEPT_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}

Runs = Iterator[tuple[str, Result]]


def run(*command: object, **variables: str) -> Result:
    words = [str(word) for word in command]
    print(*words, file=sys.stderr)
    done = subprocess.run(
        words, cwd=HERE, env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"that command failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def trainer(name: str, engine: str, *options: str, ranks: int = 1, **variables: str) -> Program:
    script = [str(HERE / "step_time.py"), f"--engine={engine}"]
    if engine == "jax":
        script, variables = [str(HERE / "peers/jax_step_time.py")], {"PYTHONPATH": str(HERE)}
    common = (f"--workload={name}", f"--steps={STEPS[name]}", f"--ranks={ranks}")
    return Program([sys.executable, *script, *common, *options], ranks, variables)


def run_alone(program: Program) -> Result:
    return run(*program.command, **program.variables)


def check_agreement(name: str, ours: Result, eager: Result) -> None:
    """A fast wrong answer is no result."""
    pairs = zip(ours["losses"], eager["losses"], strict=True)
    is_right = all(abs(a - b) <= ours["tolerance"] * abs(b) for a, b in pairs)
    if (
        not is_right
        or not ours["ranks_agree"]
        or ours["fallbacks"]
        or ours["compiles_after_warmup"]
    ):
        raise SystemExit(f"{name} went wrong:\n{ours}\nagainst\n{eager}")


def side_by_side(name: str, label: str, engines: dict[str, Program]) -> Runs:
    print(f"{name}{label}:", *engines, file=sys.stderr)
    outputs = zip(engines, run_in_turns(list(engines.values())), strict=True)
    results = {engine: json.loads(output.splitlines()[-1]) for engine, output in outputs}
    for tier in results.keys() & set(report.TIERS):
        check_agreement(name, results[tier], results["eager"])
    yield from ((engine + label, result) for engine, result in results.items())


def workload(name: str, release: Path | None, quick: bool) -> Runs:
    def usual(ranks: int = 1, **variables: str) -> dict[str, Program]:
        """These steps earn no compile, and "xla" is therefore the evaluator."""
        engines = {each: trainer(name, each, ranks=ranks, **variables) for each in ("eager", "xla")}
        if name in WORKLOADS:
            engines["compiled"] = trainer(name, "xla", ranks=ranks, **variables, **COMPILED)
        return engines

    def tuned(ranks: int) -> dict[str, Program]:
        options = ("--fused-optimizer", "--channels-last")
        return {"tuned": trainer(name, "eager", *options, ranks=ranks, **KEPT_MEMORY)}

    # Inductor takes minutes to compile an optimizer step on that many tensors.
    compilers = {"inductor": trainer(name, "inductor", *["--fused-optimizer"] * (name == "mlp"))}
    if name in ("mlp", "gpt", "resnet"):
        compilers["jax"] = trainer(name, "jax")
    peers = tuned(1) | ({} if quick else compilers)
    if release:
        peers["release"] = Program([str(release), *trainer(name, "xla").command[1:]])
    yield from side_by_side(name, "", peers | usual())
    yield from side_by_side(name, ", two ranks", usual(2) | ({} if quick else tuned(2)))
    one_core = {"on one": trainer(name, "xla")}
    yield from side_by_side(name, ", two cores", usual(1, **TWO_CORES) | one_core)


def library(quick: bool) -> Runs:
    tiers = {"xla": {}} if quick else {"xla": {}, "compiled": COMPILED}
    for job in ("llama-generate",) if quick else LIBRARY_JOBS:
        for tier, variables in tiers.items():
            result = run(sys.executable, "library_models.py", job, **variables)
            if not result["right"] or result["fallbacks"]:
                raise SystemExit(f"{job} went wrong:\n{result}")
            yield f"{job}, {tier}", result


def bf16(quick: bool) -> Runs:
    for engine in ("eager", "xla"):
        yield (
            engine,
            run_alone(trainer("gpt", engine, "--bf16", "--steps=2", *["--batch=1"] * quick)),
        )


def open_mpi() -> Result:
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "mpi_collectives")
        subprocess.run(["mpicc", "-O2", HERE / "peers/mpi_collectives.c", "-o", binary], check=True)
        options = "--allow-run-as-root -n 2 --bind-to core --mca pml ob1 --mca btl self,vader"
        return run("mpirun", *options.split(), binary)["us"]


def collectives(quick: bool) -> Runs:
    if not quick:
        yield "mpi", open_mpi()
    for engine in ("xla", "gloo"):
        result = run(sys.executable, "collectives.py", "--engine", engine)
        if result["wrong"]:
            raise SystemExit(f"{engine} gave wrong values in {result['wrong']}")
        yield engine, result["us"]


def start_up(quick: bool) -> Runs:
    yield "xla", run(sys.executable, "startup.py", "--engine=xla", "--ranks=2")
    with tempfile.TemporaryDirectory() as folder:
        program = trainer("mlp", "xla", "--steps=1", XLA_PERSISTENT_CACHE_PATH=folder, **COMPILED)
        for cache in ("cold", "warm"):
            yield cache, run_alone(program)


def main() -> None:
    others = {"library": library, "bf16": bf16, "collectives": collectives, "start-up": start_up}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=[*STEPS, *others])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a JSON file whose other groups are reused")
    parser.add_argument("--release", type=Path, help="a Python that has another torch_xla")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="one round against PyTorch alone, by default with mlp for all the workloads",
    )
    args = parser.parse_args()
    args.only = args.only or [*(["mlp"] if args.quick else STEPS), *others]
    args.rounds = 1 if args.quick else args.rounds

    groups = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    for name in args.only:
        measure = others.get(name) or functools.partial(workload, name, args.release)
        groups[name] = [dict(measure(args.quick)) for _ in range(args.rounds)]
        if args.keep:
            args.keep.write_text(json.dumps(groups))
    print(report.tables(groups))
    if args.chart:
        args.chart.write_text(report.chart(groups))


if __name__ == "__main__":
    main()
