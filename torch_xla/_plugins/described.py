"""GPUs that are only described, for which a machine without one can record and compile."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from torch_xla._extension import _C
from torch_xla._plugins import cpu, cuda
from torch_xla._plugins.platform import Platform, Pretence
from torch_xla._settings import choices, environment
from torch_xla._settings.environment import Options
from torch_xla._settings.places import Place

# XLA's GpuTargetConfigProto.
_DESCRIPTION = """
platform_name: "CUDA"  device_description_str: "{name}"
dnn_version_info {{ major: 9 minor: 20 }}  runtime_version {{ major: 13 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98  l2_cache_size: 52428800
  device_memory_size: {memory_bytes}  memory_bandwidth: {bytes_per_second}
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  name: "{name}"  device_interconnect_info {{ active_links: 18 }}
  driver_version: "13.0.0"  runtime_version: "13.2.0"  compile_time_toolkit_version: "13.2.0"
  dnn_version: "9.20.0"  cub_version: "3.1.2"
}}
"""
_GPUS_OF_A_HOST = 8


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    memory_bytes: int
    bytes_per_second: int

    @property
    def usable_bytes(self) -> int:
        return int(self.memory_bytes * cuda.MEMORY_FRACTION)

    @property
    def description(self) -> str:
        return _DESCRIPTION.format(**dataclasses.asdict(self))


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 84_942_979_072, 3_352_320_000_000),
    "h200": Card("NVIDIA H200", 150_000_000_000, 4_800_000_000_000),
}


class Pretended(Platform):
    """The CPU's plugin does what little is computed."""

    package = cpu.Cpu.package
    needs_store = False

    def __init__(self, card: Card) -> None:
        super().__init__("CUDA", Pretence("cuda", {"compute_capability": "9.0"}))
        self.card = card
        # For SPMD mode.
        self.mesh_size: int | None = None

    def find_plugin(self) -> Path:
        return cpu.Cpu("CPU").find_plugin()

    def prepare(self, plugin: Path, place: Place | None) -> tuple[Options, Options]:
        if self.pretence and choices.partitions():
            self.pretence.device_count = self.mesh_size or self.process_count()
        return {"cpu_device_count": 1}, {}

    def process_count(self) -> int:
        """A script that was tried on several CPU ranks is meant for as many GPUs."""
        return environment.read_int("CPU_NUM_DEVICES", _GPUS_OF_A_HOST, lowest=1)

    def memory_stats(self, index: int) -> Sequence[int]:
        return _C.held_bytes(index), _C.peak_bytes(index), self.card.usable_bytes
