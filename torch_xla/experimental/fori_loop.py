"""Loops on the device whose number of passes is a tensor's value. They have no gradient."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_xla._execution import loops


def _listed(values: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [values] if isinstance(values, Tensor) else [*values]


def while_loop(
    cond_fn: Callable[..., Tensor],
    body_fn: Callable[..., Tensor | Sequence[Tensor]],
    carried_inputs: Sequence[Tensor],
    additional_inputs: Sequence[object] | None = None,
) -> tuple[Tensor, ...]:
    """Both functions take the carried tensors, and then the additional ones."""
    more = additional_inputs or ()
    return tuple(
        loops.while_loop(
            lambda *carried: cond_fn(*carried, *more),
            lambda *carried: _listed(body_fn(*carried, *more)),
            _listed(carried_inputs),
        )
    )


def fori_loop(
    lower: Tensor | int,
    upper: Tensor | int,
    body_fun: Callable[..., Tensor | Sequence[Tensor]],
    *input_value: Tensor,
) -> tuple[Tensor, ...]:
    """Runs `values = body_fun(*values)`, `upper - lower` times. Returns the passes that are left,
    and then the values."""
    passes = torch.as_tensor(upper - lower, device=input_value[0].device if input_value else "xla")
    return while_loop(
        lambda left, *_: left > 0,
        lambda left, *values: (left - 1, *_listed(body_fun(*values))),
        (passes, *input_value),
    )
