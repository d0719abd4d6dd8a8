"""`ctc_loss` with its lengths on the device.

PyTorch's composite reads them on the host, which would cut the step and compile it again for each
set of lengths. The recurrence itself is in csrc/cpu/ops/ctc.cpp.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xla._rules.registry import checked, kernel


def _lengths(given: Tensor | Sequence[int], name: str, scores: Tensor) -> Tensor:
    lengths = torch.as_tensor(given)
    if lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise RuntimeError(f"ctc_loss: {name} must be integral, but is {lengths.dtype}")
    if lengths.numel() != scores.shape[1]:
        raise RuntimeError(
            f"ctc_loss: {name} must be of size batch_size, {scores.shape[1]}, but has "
            f"{lengths.numel()} elements"
        )
    return lengths.to(scores.device, torch.int64).flatten()


@kernel("ctc_loss.Tensor", "ctc_loss.IntList", above_autograd=True)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    scores = log_probs.unsqueeze(1) if log_probs.dim() == 2 else log_probs
    if scores.dim() != 3 or targets.dim() not in (1, 2):
        raise RuntimeError(
            "ctc_loss: log_probs must have 2 or 3 dims and targets 1 or 2, but their shapes are "
            f"{list(log_probs.shape)} and {list(targets.shape)}"
        )
    frames = _lengths(input_lengths, "input_lengths", scores)
    letters = _lengths(target_lengths, "target_lengths", scores)
    labels = targets.to(scores.device, torch.int64)
    fits = letters.sum() == len(labels) if labels.dim() == 1 else letters <= labels.shape[1]
    is_valid = (frames >= 0) & (frames <= len(scores)) & (letters >= 0) & fits
    message = "ctc_loss: input_lengths and target_lengths must fit log_probs and targets"
    frames, letters = (checked(each, is_valid, message) for each in (frames, letters))
    is_class = (labels >= 0) & (labels < scores.shape[2])
    if labels.dim() == 2:
        is_class |= torch.arange(labels.shape[1], device=labels.device) >= letters[:, None]
    labels = checked(labels, is_class, "ctc_loss: a target is not one of the classes")

    losses: Tensor = torch._ctc_loss(scores, labels, frames, letters, blank, zero_infinity)[0]
    if zero_infinity:
        losses = losses.masked_fill(losses == torch.inf, 0)
    if reduction == 0:
        return losses.squeeze(0) if log_probs.dim() == 2 else losses
    return (losses / letters.clamp(min=1)).mean() if reduction == 1 else losses.sum()
