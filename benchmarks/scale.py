"""Times rendezvous and all-reduce as replicas are added, and prints a Markdown table."""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys

import harness

harness.limit_threads()

import torch  # noqa: E402

import torch_xla  # noqa: E402
import torch_xla.core.xla_model as xm  # noqa: E402
import torch_xla.runtime as xr  # noqa: E402
from collectives import median_us  # noqa: E402

COUNTS = {"thread": (2, 4, 8, 16, 32, 64), "fork": (2, 4, 8, 16)}


def all_reduce(x: torch.Tensor) -> None:
    xm.all_reduce("max" if x.dtype == torch.int32 else "sum", [x])
    torch_xla.sync(wait=True)


def measure(rank: int, method: str) -> None:
    small, large = torch.tensor([rank], dtype=torch.int32).to("xla"), torch.zeros(1 << 18).to("xla")
    times = [median_us(functools.partial(xm.rendezvous, "scale", bytes(64)), 30)]
    times += [median_us(functools.partial(all_reduce, x), 30) for x in (small, large)]
    if small.item() != xr.world_size() - 1:
        raise RuntimeError(f"the greatest of {xr.world_size()} ranks is not {small.item()}")
    kind = "threads" if method == "thread" else "processes"
    cells = " | ".join(f"{each:,.0f}" for each in times)
    xm.master_print(f"| {xr.world_size()} {kind} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=COUNTS, help="one row, for CPU_NUM_DEVICES replicas")
    if method := parser.parse_args().method:
        torch_xla.launch(measure, (method,), start_method=method)
        return
    print(
        "| Replicas | rendezvous, µs | all-reduce of 4 B, µs | of 1 MB, µs |\n|---|---|---|---|",
        flush=True,
    )
    for method, counts in COUNTS.items():
        for count in counts:
            variables = os.environ | {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(count)}
            subprocess.run(
                [sys.executable, __file__, "--method", method], env=variables, check=True
            )


if __name__ == "__main__":
    main()
