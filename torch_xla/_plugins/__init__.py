"""The platforms, a module each, and the choice among them. Nothing here loads a plugin."""

import functools

from torch_xla._plugins import cpu, cuda, tpu
from torch_xla._plugins.platform import MOST_DEVICES, Platform
from torch_xla._settings import choices

__all__ = ["MOST_DEVICES", "current", "named", "pretend"]

_CPU, _CUDA, _TPU = cpu.Cpu("CPU"), cuda.Cuda("CUDA"), tpu.Tpu("TPU")
_BY_NAME = {"CPU": _CPU, "CUDA": _CUDA, "GPU": _CUDA, "TPU": _TPU}
_pretended: list[Platform] = []


def named(name: str) -> Platform:
    kind = name.strip().partition("_")[0].upper()
    return _BY_NAME.get(kind) or Platform(kind)


def pretend(platform: Platform) -> None:
    """Makes it the current one, whatever the variables say."""
    _pretended[:] = [platform]


def current() -> Platform:
    if _pretended:
        return _pretended[0]
    if name := choices.device_name():
        return named(name)
    return _best_present() if choices.selects_default_device() else Platform(None)


@functools.cache
def _best_present() -> Platform:
    if _TPU.find_library() and tpu.chip_count():
        return _TPU
    return _CUDA if _CUDA.find_library() and cuda.device_count() else _CPU
