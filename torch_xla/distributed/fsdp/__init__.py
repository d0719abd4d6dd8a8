"""Upstream's own FSDP wrapper, which Lockstep lacks. DTensor and FSDP2 work instead."""

from torch_xla import _absent

__getattr__ = _absent.refusing(__name__)
