"""Runs a test's function on several ranks."""

import concurrent.futures
import multiprocessing
import os
import pickle
import signal
import tempfile
from pathlib import Path

import pytest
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


def in_process(fn, *args, devices=1, **variables):
    """Returns what `fn(*args)` returned in a process that is no rank."""
    context = multiprocessing.get_context("forkserver")
    variables = {"CPU_NUM_DEVICES": devices} | variables
    with concurrent.futures.ProcessPoolExecutor(1, context, _set, (variables,)) as pool:
        child = pool.submit(os.getpid).result()
        try:
            return pool.submit(fn, *args).result()
        except pytest.fail.Exception:  # The test's time is up, and the pool would wait for ever.
            os.kill(child, signal.SIGKILL)
            raise


def _set(variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


os.environ["LOCKSTEP_TIMEOUT"] = str(TIMEOUT_SECONDS)
