"""Runs a test's function on several ranks."""

import os
import pickle
import tempfile
from pathlib import Path

import torch.distributed as dist

import torch_xla.distributed.xla_multiprocessing as xmp

# Below pytest's limit, so that a stuck job ends with the transport's account of who is absent.
TIMEOUT_SECONDS = 120


def run(fn, world_size, *args, group=True):
    """Returns what `fn(rank, *args)` returned on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        # One rank would run in the test's own process.
        count = None if world_size == 1 else world_size
        xmp.spawn(_rank, (fn, args, group, folder), count, start_method="forkserver")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]


def _rank(rank, fn, args, group, folder):
    if group:
        dist.init_process_group("xla", init_method="xla://")
    Path(folder, str(rank)).write_bytes(pickle.dumps(fn(rank, *args)))


os.environ["LOCKSTEP_TIMEOUT"] = str(TIMEOUT_SECONDS)
