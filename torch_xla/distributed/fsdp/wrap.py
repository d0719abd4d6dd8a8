"""Upstream's FSDP policies, which Lockstep lacks. DTensor and FSDP2 work instead."""

from torch_xla._compatibility import absent

__getattr__ = absent.refusing(__name__)
