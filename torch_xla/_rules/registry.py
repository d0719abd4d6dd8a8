"""What the modules of rules share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]

RULES: dict[str, Function] = {}
# By the op's name and dispatch key.
KERNELS: dict[tuple[str, str], Function] = {}


def rule(*names: str) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, function))
        return function

    return add


def kernel(*names: str, above_autograd: bool = False) -> Callable[[Function], Function]:
    """For an op that is no rule, since it changes several arguments or replaces a composite."""
    keys = ("XLA", "AutogradXLA") if above_autograd else ("XLA",)

    def add(function: Function) -> Function:
        KERNELS.update({(name, key): function for name in names for key in keys})
        return function

    return add


def op_named(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def rule_if_known(*names: str) -> Callable[[Function], Function]:
    """For ops that some supported version of torch lacks."""
    return rule(*(name for name in names if hasattr(torch.ops.aten, name.partition(".")[0])))


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def checked(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """`x` if `condition` holds throughout. Otherwise zeros, whose next read raises `message`."""
    result: Tensor = torch.ops.lockstep.check(x, condition, message)
    return result
