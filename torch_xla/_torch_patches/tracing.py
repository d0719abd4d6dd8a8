"""What torch.compile must know about the device and its collectives."""

import torch
from torch._subclasses import fake_tensor

_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "broadcast", "permute", "reduce_scatter")


def apply() -> None:
    # Otherwise a traced `device='xla'` is taken for another device than `xla:0`. Older versions of
    # torch have that list inline.
    names = vars(fake_tensor)
    if is_indexed := names.get("_is_indexed_device_type"):
        names["_is_indexed_device_type"] = lambda kind: kind == "xla" or is_indexed(kind)

    # A rank that ignores a collective's result must still take part in it.
    for name in _COLLECTIVES:
        torch.fx.node.has_side_effect(getattr(torch.ops.lockstep, name).default)
