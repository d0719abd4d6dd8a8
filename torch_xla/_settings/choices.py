"""The variables that apply on every platform, but for those of places.py.

The core looks up three more, which a program may change as it runs: see csrc/runtime/settings.h.
"""

import dataclasses
import os
from datetime import timedelta
from pathlib import Path

from torch_xla._settings import environment
from torch_xla._settings.environment import Options


@dataclasses.dataclass(frozen=True)
class AtStart:
    """Read once, when the runtime starts."""

    client_options: Options
    compiler_options: Options
    use_kernels: bool
    compiling: str
    cache: Path | None
    cache_is_read_only: bool
    # Whatever else the plugins read that can change an executable.
    plugin_flags: tuple[str, ...]
    plugin_threads: str

    @classmethod
    def read(cls) -> "AtStart":
        return cls(
            client_options=environment.read_options("LOCKSTEP_CLIENT_OPTIONS", takes_lists=True),
            compiler_options=environment.read_options("LOCKSTEP_COMPILER_OPTIONS"),
            use_kernels=environment.read_flag("LOCKSTEP_HOST_KERNELS", True),
            compiling=environment.read_choice("LOCKSTEP_COMPILE", ("auto", "always", "never")),
            cache=environment.read_folder("XLA_PERSISTENT_CACHE_PATH"),
            cache_is_read_only=environment.read_flag("XLA_PERSISTENT_CACHE_READ_ONLY", False),
            plugin_flags=tuple(map(environment.read_text, ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))),
            plugin_threads=environment.read_text("PJRT_NPROC"),
        )


def choose_cache(folder: str | os.PathLike[str], is_read_only: bool) -> None:
    """In the environment, so that ranks inherit it."""
    environment.update(
        {
            "XLA_PERSISTENT_CACHE_PATH": os.fspath(folder),
            "XLA_PERSISTENT_CACHE_READ_ONLY": str(int(is_read_only)),
        }
    )


# The rest is needed before the runtime starts, while a program may still change it.


def device_name() -> str:
    return environment.read_text("PJRT_DEVICE")


def clients_may_use_xla() -> bool:
    """accelerate and transformers read this, and would otherwise disagree on their device."""
    return not environment.read_text("USE_TORCH_XLA") or environment.is_on("USE_TORCH_XLA")


def choose_device(name: str) -> None:
    environment.update({"PJRT_DEVICE": name})


def partitions() -> bool:
    return environment.read_flag("XLA_USE_SPMD", False)


def choose_partitioning() -> None:
    environment.update({"XLA_USE_SPMD": "1"})


def selects_default_device() -> bool:
    return environment.read_flag("PJRT_SELECT_DEFAULT_DEVICE", True)


def plugin_path() -> Path | None:
    return environment.read_path("PJRT_LIBRARY_PATH")


def user_cache() -> Path:
    return environment.read_path("XDG_CACHE_HOME") or Path.home() / ".cache"


def plugin_device_count() -> int:
    return environment.read_int("PJRT_NUM_DEVICES", 1, lowest=1)


def rank_threads() -> str:
    """As OpenMP takes it, which may be a list."""
    return environment.read_text("OMP_NUM_THREADS")


def timeout() -> timedelta:
    return environment.read_timeout("LOCKSTEP_TIMEOUT", 1800)


def time_to_save() -> timedelta:
    return environment.read_timeout("LOCKSTEP_SAVE_TIMEOUT", 30)


def narrowing_request() -> str | None:
    """The variable, if one is set, by which upstream holds every float32 in 16 bits."""
    names = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_F16", "XLA_USE_FP16")
    return next((name for name in names if environment.is_on(name)), None)


def caches_bytecode() -> bool:
    return not environment.read_text("PYTHONDONTWRITEBYTECODE")
