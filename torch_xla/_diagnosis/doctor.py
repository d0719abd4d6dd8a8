"""Describes the installation, tries it, and says how to mend what it finds."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla import _plugins, runtime
from torch_xla._execution import ending
from torch_xla._settings import choices, environment, places
from torch_xla.distributed import xla_multiprocessing


def _show(topic: str, text: object) -> None:
    print(f"{topic + ':':<11}{text}", flush=True)


def _train_one_step(rank: int) -> None:
    dist.init_process_group("xla", init_method="xla://")
    device, count = torch_xla.device(), runtime.world_size()
    model = torch.nn.Linear(1, 1, bias=False).to(device)
    torch.nn.init.zeros_(model.weight)
    replica = torch.nn.parallel.DistributedDataParallel(model)
    replica(torch.full((1, 1), rank + 1.0, device=device)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    got, expected = xm.mesh_reduce("self-test", model.weight.item(), list), -(count + 1) / 2
    if any(abs(each - expected) > 1e-4 for each in got):
        raise RuntimeError(f"the ranks computed {got}, but each should have {expected}")
    dist.destroy_process_group()


def _reduce_once(rank: int) -> None:
    """For replicas that are threads, and so have no process group."""
    total = xm.all_reduce("sum", torch.ones((), device=torch_xla.device())).item()
    if total != runtime.world_size():
        raise RuntimeError(f"{runtime.world_size()} ranks counted themselves as {total}")


def _advice(cores: int) -> Iterator[str]:
    yield from _plugins.current().advice(cores)
    if places.is_rank():
        yield "RANK and WORLD_SIZE are set, so `launch` starts no ranks. Unset them outside a job."
    if not choices.caches_bytecode():
        yield "PYTHONDONTWRITEBYTECODE can slow every rank's import. Unset it."


def _version_of(plugin: Path) -> str:
    chosen = _plugins.current()
    if plugin != chosen.find_library():
        return ""
    try:
        return f" ({importlib.metadata.version(chosen.package.partition('[')[0])})"
    except importlib.metadata.PackageNotFoundError:
        return ""


def _describe() -> None:
    _show("Lockstep", f"{torch_xla.__version__} in {torch_xla.__path__[0]}")
    _show("torch", torch.__version__)
    _show("Python", f"{platform.python_version()} on {platform.platform()}")
    plugin = _plugins.current().find_plugin()
    _show("plugin", f"{plugin}{_version_of(plugin)}")
    _show("devices", f"{_plugins.current().host_device_count()} of type {runtime.device_type()}")
    cores = len(os.sched_getaffinity(0))
    share = choices.rank_threads() or max(1, cores // _plugins.current().process_count())
    _show(
        "threads",
        f"{share} a rank, on {cores} cores with {torch.backends.cpu.get_cpu_capability()}",
    )
    for advice in _advice(cores):
        _show("advice", advice)


def main() -> int:
    try:
        _describe()
        chosen = _plugins.current()
        count, has_threads = chosen.self_test_ranks(), chosen.devices_per_process() > 1
        alone = {"RANK": "", "WORLD_SIZE": "", "LOCKSTEP_TIMEOUT": "120"}
        with environment.overridden(alone):
            xla_multiprocessing.spawn(_reduce_once if has_threads else _train_one_step, (), count)
    except Exception as error:
        _show("problem", ending.explain(error))
        return 1
    _show("self-test", f"passed on {count or 'all'} rank{'s' * (count != 1)}")
    return 0
