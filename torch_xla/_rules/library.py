"""Ops that the platform may have a library for, which a program then calls without a cut."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xla._extension import _C
from torch_xla._rules.registry import checked, op_named

exists = _C.has_library


def suits_batches() -> bool:
    """In SPMD mode each device would get the whole batch."""
    return exists() and not _C.partitions()


def outputs_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Empty tensors, as the op's meta function lays them out. An undefined one has no elements."""

    def without_contents(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    models = op_named(name)(*tree_map_only(Tensor, without_contents, args), **kwargs)
    return [
        args[0].new_empty(0)
        if x is None
        else args[0].new_empty_strided(x.shape, x.stride(), dtype=x.dtype)
        for x in tree_leaves(models)
    ]


def attempt(name: str, outputs: Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Fills `outputs`, and returns whether the library accepted the arguments."""
    return _C.call_library(
        name if "::" in name else f"aten::{name}", list(outputs), *args, **kwargs
    )


def call(name: str, outputs: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    succeeded = attempt(name, outputs, *args, **kwargs)
    message = f"{name}: its arguments are invalid. The same call on the CPU says why."
    return [checked(each, succeeded, message) for each in outputs]
