"""Builds one rank's programs for jobs of the given sizes, and prints a JSON line for each.

The plugin is the tests' stand-in, which claims that many devices and compiles nothing. So this
measures Lockstep's part alone: the text, the time to record and print it, and the store's load.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla._extension import _C
from torch_xla._job import stores


class CountingStore(dist.Store):
    """As if every other rank had already arrived."""

    def __init__(self, world_size: int) -> None:
        super().__init__()
        self.world_size, self.calls = world_size, 0

    def set(self, key: str, value: str) -> None:
        self.calls += 1

    def add(self, key: str, amount: int) -> int:
        self.calls += 1
        return self.world_size

    def check(self, keys: list[str]) -> bool:
        self.calls += 1
        return False


def measure(size: int, folder: str) -> None:
    place = {"RANK": size - 1, "WORLD_SIZE": size, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(WRAPPER_JOB=f"{10 * (size - 1)},{size}", WRAPPER_FAULT="compile")
    os.environ["LOCKSTEP_DUMP_DIR"] = folder
    store = CountingStore(size)
    stores.at_master = lambda *_: store
    xm.set_replication(torch_xla.device(), ["xla:0"])
    x, ring = torch.ones(size, 4).to("xla"), [[i, (i + 1) % size] for i in range(size)]
    calls = [
        lambda: xm.all_reduce("sum", x),
        lambda: xm.all_gather(x[0]),
        lambda: xm.reduce_scatter("sum", x, 1, 0, size),
        lambda: xm.all_to_all(x, 0, 0, size),
        lambda: xm.collective_permute(x, ring),
        lambda: xm.collective_broadcast([x]),
        lambda: xm.rendezvous("pod"),
    ]
    start = time.perf_counter()
    for call in calls:
        for part in (call, lambda: torch_xla.sync(wait=True)):
            with contextlib.suppress(RuntimeError):
                part()
    seconds = time.perf_counter() - start
    sizes = [path.stat().st_size for path in Path(folder).iterdir()]
    figures = {"replicas": size, "rank": _C.rank_of_device(0), "programs": len(sizes)}
    figures |= {"bytes": sum(sizes), "ms": round(1e3 * seconds, 1), "store_calls": store.calls}
    print(json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[64, 256, 1024, 4096])
    sizes = parser.parse_args().sizes
    with tempfile.TemporaryDirectory() as folder:
        if "WRAPPED_PLUGIN" not in os.environ:
            sys.path.append(str(Path(__file__).parents[1] / "tests"))
            import wrapper

            variables = {name: str(value) for name, value in wrapper.build(folder).items()}
            sys.exit(subprocess.call([sys.executable, *sys.argv], env=os.environ | variables))
        for size in sizes:
            rank = multiprocessing.get_context("fork").Process(
                target=measure, args=(size, f"{folder}/{size}")
            )
            rank.start()
            rank.join()
            if rank.exitcode:
                sys.exit(1)


if __name__ == "__main__":
    main()
