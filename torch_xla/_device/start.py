"""Starts the runtime, when the core first needs it."""

import dataclasses
import hashlib
import os
import sys
import warnings
from pathlib import Path

import torch
from torch._C._distributed_c10d import Store

from torch_xla import _plugins
from torch_xla._device import devices
from torch_xla._extension import _C
from torch_xla._job import membership
from torch_xla._plugins.platform import Pretence
from torch_xla._settings import choices, environment
from torch_xla._settings.environment import Options


@dataclasses.dataclass(frozen=True)
class Settings:
    """See csrc/runtime/settings.h."""

    plugin_path: str
    client_options: Options
    compiler_options: Options
    store: Store | None
    cache_folder: str
    cache_is_read_only: bool
    use_kernels: bool
    compiling: _C.Compiling
    has_peers: bool
    pretence: Pretence | None
    partitions: bool


def start() -> None:
    platform = _plugins.current()
    plugin = platform.find_plugin()
    place = membership.process_place() if devices.is_rank() else None
    has_peers = place is not None and place.world_size > 1
    # The plugin logs every client that it makes, and warns of its partitioner at every compile.
    environment.set_default("TF_CPP_MIN_LOG_LEVEL", "2" if choices.partitions() else "1")
    client_options, compiler_options = platform.prepare(plugin, place)
    chosen = choices.AtStart.read()
    _warn_of_narrowing()
    threads = chosen.plugin_threads or str(torch.get_num_threads())
    variables = platform.plugin_variables() | {"PJRT_NPROC": threads}
    settings = Settings(
        plugin_path=str(plugin),
        client_options=client_options | chosen.client_options,
        compiler_options=compiler_options | chosen.compiler_options,
        store=membership.plugin_store() if has_peers and platform.needs_store else None,
        cache_folder=_cache_folder(chosen, plugin, variables),
        cache_is_read_only=chosen.cache_is_read_only,
        use_kernels=chosen.use_kernels,
        compiling=getattr(_C.Compiling, chosen.compiling.upper()),
        has_peers=has_peers,
        pretence=platform.pretence,
        partitions=choices.partitions(),
    )
    # Ranks that this process launches later must not inherit them.
    with environment.overridden(variables):
        _C.start_with(settings)


def _warn_of_narrowing() -> None:
    """Lightning and Accelerate set these themselves, and get their 16 bits in another way."""
    clients = ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate")
    if (name := choices.narrowing_request()) and not any(map(sys.modules.get, clients)):
        warnings.warn(
            f"{name} is set, but float32 tensors stay float32. Use torch.autocast('xla'), or "
            "convert the model and its inputs with .to(torch.bfloat16).",
            stacklevel=1,
        )


def _cache_folder(chosen: choices.AtStart, plugin: Path, variables: dict[str, str]) -> str:
    """An executable is good only for what made it. The core adds the device's model."""
    if chosen.cache is None:
        return ""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    makers = features, _fingerprint(plugin), chosen.plugin_flags, variables
    return str(chosen.cache / hashlib.sha256(repr(makers).encode()).hexdigest()[:16])


def _fingerprint(library: Path) -> str:
    """The same for every copy of a build. Hashing all of a plugin would take a second, and its two
    ends hold its build id, if any, and the addresses of its sections and symbols."""
    end = 1 << 20
    with library.open("rb") as file:
        head, size = file.read(end), file.seek(0, os.SEEK_END)
        file.seek(max(0, size - end))
        return f"{size} {hashlib.sha256(head + file.read()).hexdigest()}"
