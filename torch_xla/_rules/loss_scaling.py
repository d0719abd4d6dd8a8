"""The two ops of `torch.amp.GradScaler`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xla._rules.registry import kernel


@kernel("_amp_foreach_non_finite_check_and_unscale_")
def check_and_unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(inverse_scale.reshape(()))


@kernel("_amp_update_scale_")
def update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    overflowed = found_inf.reshape(()) != 0
    is_due = streak + 1 == interval
    grown = scale * growth
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    streak.copy_(torch.where(overflowed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(overflowed, scale * backoff, kept))
