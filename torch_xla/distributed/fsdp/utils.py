"""Activation checkpointing for a whole module."""

import functools
from typing import TypeVar

from torch import nn

from torch_xla._compatibility import absent
from torch_xla.distributed.spmd import XLAPatchedLinear, apply_xla_patch_to_nn_linear
from torch_xla.utils.checkpoint import checkpoint

__all__ = ["XLAPatchedLinear", "apply_xla_patch_to_nn_linear", "checkpoint_module"]
__getattr__ = absent.refusing(
    __name__,
    {
        "BucketizedReduceScatter DummyReduceScatter dummy_all_gather dummy_all_reduce": (
            "Use xm's collectives."
        )
    },
)

_Module = TypeVar("_Module", bound=nn.Module)


def checkpoint_module(module: _Module) -> _Module:
    """Changes `module` so that its backward pass computes its activations again."""
    # Unlike a closure, this follows the module into a deep copy.
    own = vars(module).get("forward") or functools.partial(type(module).forward, module)
    module.forward = functools.partial(checkpoint, own)
    return module
