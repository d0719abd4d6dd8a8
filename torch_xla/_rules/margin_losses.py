"""The gradients of the margin losses over many classes."""

import torch
from torch import Tensor

from torch_xla._rules.registry import rule, widened

_MEAN = 1


def _scaled(slopes: Tensor, grad: Tensor, x: Tensor, reduction: int) -> Tensor:
    count = slopes.numel() if reduction == _MEAN else slopes.size(1)
    return (slopes * grad.reshape(-1, 1) / count).view(x.shape).to(x.dtype)


@rule("multi_margin_loss_backward")
def one_label(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None,
    reduction: int,
) -> Tensor:
    scores, labels = torch.atleast_2d(widened(x)), target.reshape(-1, 1)
    gaps = (margin - scores.gather(1, labels) + scores).scatter(1, labels, 0)
    slopes = torch.where(gaps > 0, 1.0 if p == 1 else 2 * gaps, 0).to(scores.dtype)
    if weight is not None:
        slopes = slopes * weight[labels]
    return _scaled(slopes.scatter(1, labels, -slopes.sum(1, True)), grad, x, reduction)


@rule("multilabel_margin_loss_backward")
def several_labels(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    scores, labels = torch.atleast_2d(widened(x), target)
    is_listed = (labels < 0).cumsum(1) == 0
    labels = labels * is_listed
    # As [sample, listed label, other class].
    is_short = 1 - scores.gather(1, labels)[..., None] + scores[:, None] > 0
    pairs = is_short & is_listed[..., None] & (torch.atleast_2d(is_target) == 0)[:, None]
    slopes = pairs.sum(1).scatter_add(1, labels, -pairs.sum(2))
    return _scaled(slopes.to(scores.dtype), grad, x, reduction)
