"""What a kind of device does in its own way. Other code asks it for behaviour, not for its name."""

import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_xla._extension import _C
from torch_xla._settings import choices
from torch_xla._settings.environment import Options
from torch_xla._settings.places import Place

# In one process: as many as torch's device index can count.
MOST_DEVICES = 127


@dataclasses.dataclass
class Pretence:
    """See csrc/runtime/settings.h."""

    platform: str
    device_attributes: dict[str, str]
    device_count: int = 1


@dataclasses.dataclass
class Platform:
    """This class is what any plugin gets."""

    name: str | None
    # Set if the devices are not there, and this process stands for all ranks.
    pretence: Pretence | None = None

    # What to install for the plugin, if that is known.
    package = ""
    # Whether a process that has started its runtime keeps the devices from others.
    holds_devices = True
    # Whether the plugin may connect the devices of several processes.
    connects_processes = True
    # Whether it needs the job's store for that.
    needs_store = True
    # Whether only the started plugin can tell a process its rank.
    decides_ranks = False
    # Whether a framework that looks for an XLA device should find this one unasked.
    is_offered_unasked = False

    def find_library(self) -> Path | None:
        return None

    def require_device(self) -> None:
        """Raises a one-line error if the driver or the device is missing."""

    def find_plugin(self) -> Path:
        """Raises a one-line error if the plugin, its driver or its device is missing."""
        given = choices.plugin_path()
        if given and not given.is_file():
            raise RuntimeError(
                f"PJRT_LIBRARY_PATH is {str(given)!r}, but there is no such file. Point it at a "
                "PJRT plugin, or unset it."
            )
        if path := given or self.find_library():
            self.require_device()
            return path
        if self.package:
            raise RuntimeError(
                f"the PJRT plugin for {self.name} is missing. Run `pip install "
                f"{shlex.quote(self.package)}`."
            )
        raise RuntimeError(
            f"PJRT_DEVICE is {choices.device_name() or None!r}, for which no plugin is known. Set "
            "PJRT_DEVICE=CPU, CUDA or TPU, or give the path of its plugin in PJRT_LIBRARY_PATH."
        )

    def process_count(self) -> int:
        """How many `launch` starts on this host by default."""
        return choices.plugin_device_count()

    def devices_per_process(self) -> int:
        return 1

    def host_device_count(self) -> int:
        return self.process_count() * self.devices_per_process()

    def thread_count(self) -> int:
        """How many replicas `launch` starts as threads by default."""
        return _C.device_count()

    def place_ranks(self, variables: list[dict[str, str]]) -> None:
        """May change the variables of the ranks that `launch` is about to start."""

    def prepare(self, plugin: Path, place: Place | None) -> tuple[Options, Options]:
        """Readies the process for the plugin, and returns its client's and its compiler's options.

        `place` is None in a process that is no rank.
        """
        return {}, {}

    def plugin_variables(self) -> dict[str, str]:
        """What the environment holds only while the plugin starts, so that no child inherits it."""
        return {}

    def memory_stats(self, index: int) -> Sequence[int]:
        """The bytes in use, their peak and their limit."""
        if stats := _C.memory_stats(index):
            return stats
        raise NotImplementedError(f"the {self.name} plugin keeps no memory statistics")

    def accelerator_type(self) -> str:
        return self.name or "unknown"

    def self_test_ranks(self) -> int | None:
        """None stands for all of the host's."""
        return min(2, self.process_count())

    def advice(self, cores: int) -> Iterator[str]:
        """For `python -m torch_xla`."""
        return iter(())
