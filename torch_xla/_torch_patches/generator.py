"""Lets `torch.manual_seed`, `fork_rng` and activation checkpointing reach the device's generator.

The first seeds a fixed list of devices. The others look for a module named `torch.xla`.
"""

import functools

import torch

from torch_xla._device import devices
from torch_xla._torch_patches import device_module


def apply() -> None:
    torch._register_device_module("xla", device_module)
    seed_custom_device = torch.random._seed_custom_device

    @functools.wraps(seed_custom_device)
    def seed_xla_too(seed: int) -> None:
        seed_custom_device(seed)
        devices.seed_all(seed)

    torch.random._seed_custom_device = seed_xla_too
