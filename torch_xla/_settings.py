"""What the runtime is started with."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path

import torch
from torch._C._distributed_c10d import Store

from torch_xla import _environment, _plugins
from torch_xla._job import membership, places
from torch_xla._plugins import cuda, tpu
from torch_xla._plugins.cuda import Options

# The CPU plugin aborts the process if a replica is later than this. Lockstep has its own timeout.
_NEVER_ABORT = "--xla_cpu_collective_call_terminate_timeout_seconds"


@dataclasses.dataclass(frozen=True)
class Settings:
    plugin_path: str
    client_options: Options
    compiler_options: Options
    store: Store | None
    cache_folder: str
    cache_is_read_only: bool
    threads: int
    keep_freed_memory: bool
    use_kernels: bool
    cpu_capability: str


def choose() -> Settings:
    plugin, kind = _plugins.find_plugin(), _plugins.device_type()
    place = membership.process_place() if places.is_rank() or membership.has_peers() else None
    has_peers = place is not None and place.world_size > 1
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # The plugin logs every client it makes.
    client: Options = {}
    compiler: Options = {}
    if kind == "CPU":
        count = min(_plugins.host_device_count(), _plugins.MOST_DEVICES)
        client = {"cpu_device_count": 1 if has_peers else count}
        if (
            count > 1
            and not has_peers
            and _NEVER_ABORT not in (flags := os.environ.get("XLA_FLAGS", ""))
        ):
            os.environ["XLA_FLAGS"] = f"{flags} {_NEVER_ABORT}=1000000".strip()
    elif kind == "CUDA":
        client, compiler = cuda.client_options(place), cuda.compiler_options(plugin)
        cuda.preload_libraries(plugin)
    elif kind == "TPU":
        tpu.set_variables(place)
        client = {
            "max_inflight_computations": 32,
            "ml_framework_name": "PyTorch/XLA",
            "ml_framework_version": torch.__version__,
        }
    settings = Settings(
        plugin_path=str(plugin),
        client_options=client | _options_in("LOCKSTEP_CLIENT_OPTIONS", takes_lists=True),
        compiler_options=compiler | _options_in("LOCKSTEP_COMPILER_OPTIONS"),
        # libtpu's processes find each other by its variables.
        store=membership.plugin_store() if has_peers and kind not in ("CPU", "TPU") else None,
        cache_folder="",
        cache_is_read_only=_environment.read_flag("XLA_PERSISTENT_CACHE_READ_ONLY", False),
        threads=torch.get_num_threads(),
        keep_freed_memory=kind == "CPU"
        and _environment.read_flag("LOCKSTEP_KEEP_FREED_MEMORY", True),
        use_kernels=_environment.read_flag("LOCKSTEP_HOST_KERNELS", True),
        cpu_capability=torch.backends.cpu.get_cpu_capability(),
    )
    return dataclasses.replace(settings, cache_folder=_cache_folder(settings))


def _options_in(name: str, takes_lists: bool = False) -> Options:
    def is_option(value: object) -> bool:
        if isinstance(value, list):
            return takes_lists and all(isinstance(each, int) for each in value)
        return isinstance(value, int | float | str)

    text = os.environ.get(name) or "{}"
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict) or not all(map(is_option, options.values())):
        kinds = "booleans, numbers and strings" + ", or lists of whole numbers" * takes_lists
        raise ValueError(f"{name} is {text!r}, but must be a JSON object of {kinds}")
    return options


def _cache_folder(settings: Settings) -> str:
    """An executable is good only for what made it. The core adds the device's model."""
    root = os.environ.get("XLA_PERSISTENT_CACHE_PATH")
    if not root:
        return ""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    binaries = Path(settings.plugin_path), *Path(__file__).parent.glob("_lockstep*.so")
    builds = [(each.st_size, each.st_mtime_ns) for each in map(Path.stat, binaries)]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "PJRT_NPROC")]
    makers = features, builds, flags, settings.threads, settings.compiler_options
    return str(Path(root).absolute() / hashlib.sha256(repr(makers).encode()).hexdigest()[:16])
