"""What torch.compile must know about the device and its collectives."""

import functools
from typing import Any

import torch
from torch._subclasses import fake_tensor

from torch_xla._execution import traced_graphs
from torch_xla._torch_patches import after_import

_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "broadcast", "permute", "reduce_scatter")


def _replace_openxla(module: Any) -> None:
    """PyTorch's traces the backward pass too, which gains nothing here and fails on dropout within
    a checkpoint."""
    from torch._dynamo.backends import registry

    registry._COMPILER_FNS["openxla"] = traced_graphs.replaying


def apply() -> None:
    # Inductor has no code for the device.
    inductor = torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(inductor)
    def by_device(self: Any, graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        if traced_graphs.uses_the_device(graph):
            return traced_graphs.replaying(graph, inputs)
        return inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = by_device  # type: ignore[method-assign, assignment]
    after_import.change("torch._dynamo.backends.torchxla", _replace_openxla)

    # Otherwise a traced `device='xla'` is taken for another device than `xla:0`. Older versions of
    # torch have that list inline.
    names = vars(fake_tensor)
    if is_indexed := names.get("_is_indexed_device_type"):
        names["_is_indexed_device_type"] = lambda kind: kind == "xla" or is_indexed(kind)

    # A rank that ignores a collective's result must still take part in it.
    for name in _COLLECTIVES:
        torch.fx.node.has_side_effect(getattr(torch.ops.lockstep, name).default)
