"""Chooses the PJRT plugin and counts its devices. Nothing here loads it."""

import functools
import os
import shlex
from pathlib import Path

from torch_xla import _environment
from torch_xla._plugins import cuda, packages, tpu

# In one process: as many as torch's device index can count.
MOST_DEVICES = 127


def kind_named(name: str) -> str:
    kind = name.partition("_")[0].upper()
    return "CUDA" if kind == "GPU" else kind


def device_type() -> str | None:
    if name := os.environ.get("PJRT_DEVICE"):
        return kind_named(name)
    return _best_present() if _environment.read_flag("PJRT_SELECT_DEFAULT_DEVICE", True) else None


@functools.cache
def _best_present() -> str:
    if tpu.find_library() and tpu.chip_count():
        return "TPU"
    return "CUDA" if cuda.find_library() and cuda.device_count() else "CPU"


def host_process_count() -> int:
    """How many processes `launch` starts by default."""
    kind = device_type()
    if kind == "TPU":
        return tpu.process_count()
    if kind == "CUDA":
        return cuda.device_count()
    count = _environment.read_int("CPU_NUM_DEVICES", 1, lowest=1)
    return count if kind == "CPU" else _environment.read_int("PJRT_NUM_DEVICES", 1, lowest=1)


def devices_per_process() -> int:
    return tpu.devices_per_chip() if device_type() == "TPU" else 1


def host_device_count() -> int:
    return host_process_count() * devices_per_process()


def find_plugin() -> Path:
    """Raises a one-line error if the plugin, its driver or its device is missing."""
    kind = device_type()
    given = os.environ.get("PJRT_LIBRARY_PATH")
    if given and not Path(given).is_file():
        raise RuntimeError(
            f"PJRT_LIBRARY_PATH is {given!r}, but there is no such file. Point it at a PJRT "
            "plugin, or unset it."
        )
    path = Path(given).absolute() if given else _installed(kind)
    if kind == "CUDA":
        cuda.require_device()
    if kind == "TPU":
        tpu.require_device()
    return path


def _installed(kind: str | None) -> Path:
    finders = {
        "CPU": (_find_cpu_library, "xla-cpu-pjrt"),
        "CUDA": (cuda.find_library, cuda.PACKAGE),
        "TPU": (tpu.find_library, "libtpu"),
    }
    if kind not in finders:
        raise RuntimeError(
            f"PJRT_DEVICE is {os.environ.get('PJRT_DEVICE')!r}, for which no plugin is known. Set "
            "PJRT_DEVICE=CPU, CUDA or TPU, or give the path of its plugin in PJRT_LIBRARY_PATH."
        )
    find, package = finders[kind]
    if path := find():
        return path
    raise RuntimeError(
        f"the PJRT plugin for {kind} is missing. Run `pip install {shlex.quote(package)}`."
    )


def _find_cpu_library() -> Path | None:
    return packages.find_file("xla_plugins", "xla_cpu_pjrt/xla_cpu_pjrt.so")
