"""The host's processor, through the plugin that is always installed."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_xla._extension import _C
from torch_xla._plugins import cuda, packages, tpu
from torch_xla._plugins.platform import MOST_DEVICES, Platform
from torch_xla._settings import choices, environment
from torch_xla._settings.environment import Options
from torch_xla._settings.places import Place

# The plugin aborts the process if a replica is later than this. Lockstep has its own timeout.
_ABORT_AFTER = "--xla_cpu_collective_call_terminate_timeout_seconds"


def _evaluates() -> bool:
    """What the platform will say, once it has been made."""
    chosen = choices.AtStart.read()
    return chosen.use_kernels and chosen.compiling != "always" and not choices.partitions()


def _check_flags(plugin: Path) -> None:
    """The plugin ends the process over a flag that it cannot parse."""
    if environment.exists("XLA_FLAGS"):
        environment.update({"XLA_FLAGS": environment.read_text("XLA_FLAGS")})
    flags = environment.read_text("XLA_FLAGS")
    if flags and (printed := _C.rehearse_start(str(plugin))) is not None:
        complaint = re.search(r"^[EF]\d.*?\] (.*)", printed, re.MULTILINE)
        raise ValueError(
            f"XLA_FLAGS is {flags!r}, which the plugin refuses: "
            + (complaint[1] if complaint else printed)
        )


class Cpu(Platform):
    package = "xla-cpu-pjrt"
    holds_devices = False
    connects_processes = False
    needs_store = False

    def find_library(self) -> Path | None:
        return packages.find_file("xla_plugins", "xla_cpu_pjrt/xla_cpu_pjrt.so")

    def process_count(self) -> int:
        return environment.read_int("CPU_NUM_DEVICES", 1, lowest=1)

    def thread_count(self) -> int:
        return self.host_device_count()

    def prepare(self, plugin: Path, place: Place | None) -> tuple[Options, Options]:
        _check_flags(plugin)
        count = min(self.host_device_count(), MOST_DEVICES)
        if place is not None and place.world_size > 1:
            if choices.partitions():
                raise RuntimeError(
                    f"SPMD mode cannot span {place.world_size} processes on the CPU, whose plugin "
                    "does not connect them. Run one process, with CPU_NUM_DEVICES devices."
                )
            count = 1
        if count > 1:
            environment.add_flag("XLA_FLAGS", _ABORT_AFTER, "1000000")
        # Before the plugin starts its threads, which would each get an arena.
        if environment.read_flag("LOCKSTEP_KEEP_FREED_MEMORY", True):
            _C.keep_freed_memory(_evaluates())
        return {"cpu_device_count": count}, {}

    def memory_stats(self, index: int) -> Sequence[int]:
        """The device's memory is the process's own."""
        lines = Path("/proc/self/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        used, peak = (1024 * int(status[field].split()[0]) for field in ("VmRSS", "VmHWM"))
        return used, peak, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def self_test_ranks(self) -> int | None:
        return 2

    def advice(self, cores: int) -> Iterator[str]:
        ranks, threads = self.process_count(), environment.read_int("OMP_NUM_THREADS", 1, lowest=1)
        if ranks * threads > cores:
            yield (
                f"{ranks} ranks of {threads} threads will share {cores} cores. Lower "
                "CPU_NUM_DEVICES or OMP_NUM_THREADS."
            )
        if cuda.device_count() > 0:
            install = f"Run `pip install '{cuda.Cuda.package}'`"
            step = "Unset PJRT_DEVICE" if cuda.find_library() else install
            yield f"this machine has a GPU that is not used. {step}."
        if tpu.chip_count() > 0:
            yield "this machine has a TPU that is not used. Install libtpu, and unset PJRT_DEVICE."
