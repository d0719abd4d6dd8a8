"""Chooses the PJRT plugin and its settings. Nothing here loads it."""

import dataclasses
import hashlib
import importlib.util
import os
from pathlib import Path

import torch

from torch_xla import _environment


@dataclasses.dataclass(frozen=True)
class Settings:
    plugin_path: str
    client_options: dict[str, int]
    threads: int
    keep_freed_memory: bool
    cache_folder: str
    cache_is_read_only: bool


def device_type() -> str | None:
    if name := os.environ.get("PJRT_DEVICE"):
        return name.partition("_")[0].upper()
    return "CPU" if _environment.read_flag("PJRT_SELECT_DEFAULT_DEVICE", True) else None


def host_device_count() -> int:
    """How many ranks `launch` starts by default."""
    count = _environment.read_int("CPU_NUM_DEVICES", 1, lowest=1)
    return count if device_type() == "CPU" else 1


def find_plugin() -> Path:
    kind = device_type()
    if given := os.environ.get("PJRT_LIBRARY_PATH"):
        if not Path(given).is_file():
            raise RuntimeError(
                f"PJRT_LIBRARY_PATH is {given!r}, but there is no such file. Point it at a PJRT "
                "plugin, or unset it to use the CPU."
            )
        return Path(given).absolute()
    if kind != "CPU":
        raise RuntimeError(
            f"PJRT_DEVICE is {os.environ.get('PJRT_DEVICE')!r}, for which no plugin is known. Set "
            "PJRT_DEVICE=CPU, or give the path of that device's plugin in PJRT_LIBRARY_PATH."
        )
    namespace = importlib.util.find_spec("xla_plugins")
    for folder in (namespace and namespace.submodule_search_locations) or []:
        if (path := Path(folder, "xla_cpu_pjrt", "xla_cpu_pjrt.so")).is_file():
            return path
    raise RuntimeError("the CPU's PJRT plugin is missing. Run `pip install xla-cpu-pjrt`.")


def _cache_folder() -> str:
    """An executable is machine code, good only for what made it."""
    root = os.environ.get("XLA_PERSISTENT_CACHE_PATH")
    if not root:
        return ""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    plugin, ours = find_plugin().stat(), Path(__file__).parent.glob("_lockstep*.so")
    builds = [(each.st_size, each.st_mtime_ns) for each in (plugin, *map(Path.stat, ours))]
    threads = os.environ.get("PJRT_NPROC") or torch.get_num_threads()
    makers = features, builds, os.environ.get("XLA_FLAGS"), threads
    return str(Path(root).absolute() / hashlib.sha256(repr(makers).encode()).hexdigest()[:16])


def choose_settings() -> Settings:
    """Called when the runtime starts."""
    is_cpu = device_type() == "CPU"
    host_device_count()  # A bad value is an error even where nothing is launched.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # The plugin logs every client it makes.
    return Settings(
        plugin_path=str(find_plugin()),
        client_options={"cpu_device_count": 1} if is_cpu else {},
        threads=torch.get_num_threads(),
        keep_freed_memory=is_cpu and _environment.read_flag("LOCKSTEP_KEEP_FREED_MEMORY", True),
        cache_folder=_cache_folder(),
        cache_is_read_only=_environment.read_flag("XLA_PERSISTENT_CACHE_READ_ONLY", False),
    )
