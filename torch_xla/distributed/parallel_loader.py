"""Loaders that move each batch to the device and end a step between batches."""

import collections
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from torch_xla._compatibility import absent
from torch_xla._device import devices as _devices
from torch_xla._execution import steps
from torch_xla._training import transfers
from torch_xla._training.buckets import Buckets as Buckets
from torch_xla._training.prefetch import Prefetcher

__getattr__ = absent.refusing(__name__, {"PerDeviceQueue": "Use ParallelLoader.per_device_loader."})


def _tells_its_position(loader: object) -> bool:
    """Running such a loader ahead would make a resumed run skip batches, and would make
    accelerate end its accumulation and trim its metrics too early."""
    return hasattr(loader, "state_dict") or hasattr(loader, "gradient_state")


def _indexed(given: torch.device | str) -> torch.device:
    device = torch.device(given)
    return torch.device("xla", _devices.index_of(device)) if device.type == "xla" else device


class PerDeviceLoader:
    """One pass over the batches. It syncs before every `batches_per_execution`, and at the end."""

    def __init__(self, source: "ParallelLoader", device: torch.device) -> None:
        self._source = source
        self._device = device
        self._turns = itertools.cycle(range(source.batches_per_execution))

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        # Before the fetch, so that the device computes while the next batch is loaded.
        has_synced = next(self._turns) == 0
        if has_synced:
            steps.sync()
        try:
            batch = self._source.next_batch(self._device)
        except StopIteration:
            if not has_synced:
                steps.sync()
            raise
        return transfers.to_device(batch, self._device, self._source.input_sharding)

    next = __next__


class ParallelLoader:
    """One pass over `cpu_loader`, up to `loader_prefetch_size` batches ahead of the loop.

    Several devices take the batches in turn, and an incomplete last round is dropped.
    A batch is uploaded when the loop takes it, so the options for upload threads change nothing.
    `buckets` pads each batch first. `input_sharding` is a `ShardingSpec`, which applies to the
    tensors of its rank, or a dict with one for each key of a batch.
    """

    def __init__(
        self,
        cpu_loader: Iterable[Any],
        devices: Sequence[torch.device | str],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: transfers.InputSharding = None,
        buckets: Buckets | None = None,
    ) -> None:
        if not devices:
            raise ValueError("ParallelLoader: `devices` is empty")
        if batches_per_execution < 1:
            raise ValueError(
                f"batches_per_execution must be at least 1, but is {batches_per_execution}"
            )
        self.input_sharding = input_sharding
        self.batches_per_execution = batches_per_execution
        self._cpu_loader: Any = cpu_loader
        self._batches = iter(cpu_loader) if buckets is None else map(buckets, cpu_loader)
        self._dealt: dict[torch.device, collections.deque[Any]] = {
            _indexed(device): collections.deque() for device in devices
        }
        self._lock = threading.Lock()
        self._prefetch_size = 0 if _tells_its_position(cpu_loader) else loader_prefetch_size

    def __len__(self) -> int:
        return len(self._cpu_loader) // len(self._dealt)

    def per_device_loader(self, device: torch.device | str) -> PerDeviceLoader:
        if _indexed(device) not in self._dealt:
            raise ValueError(f"per_device_loader: {device} is not among {[*map(str, self._dealt)]}")
        return PerDeviceLoader(self, _indexed(device))

    def next_batch(self, device: torch.device) -> Any:
        with self._lock:
            if not self._dealt[device]:
                batches = [self._fetch() for _ in self._dealt]
                for hand, batch in zip(self._dealt.values(), batches, strict=True):
                    hand.append(batch)
            return self._dealt[device].popleft()

    def _fetch(self) -> Any:
        # The first fetch is made here, since it draws the sampler's seed from the global generator.
        batch = next(self._batches)
        if self._prefetch_size > 0:
            self._batches, self._prefetch_size = Prefetcher(self._batches, self._prefetch_size), 0
        return batch

    def close(self) -> None:
        self._batches = iter(())


class MpDeviceLoader:
    """Wraps a loader for any number of passes. `kwargs` are those of `ParallelLoader`."""

    def __init__(self, loader: Any, device: torch.device | str, **kwargs: Any) -> None:
        self._loader = loader
        self._device = device
        self._parallel_loader_kwargs = kwargs

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        """`dataset`, `sampler` and the rest are the wrapped loader's."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        one_pass = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return one_pass.per_device_loader(self._device)
