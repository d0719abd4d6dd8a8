"""The ops that take PyTorch's own decomposition."""

import functools
from typing import Any

import torch
from torch._decomp import decomposition_table

from torch_xla._rules.registry import op_named, rule

_OPS = """
    _prelu_kernel _prelu_kernel_backward binary_cross_entropy_backward
    channel_shuffle count_nonzero.dim_IntList glu glu_backward huber_loss
    huber_loss_backward isin.Tensor_Tensor max_unpool2d max_unpool3d
    multi_margin_loss multilabel_margin_loss_forward nan_to_num nansum native_dropout_backward
    nll_loss2d_backward pixel_shuffle pixel_unshuffle renorm smooth_l1_loss smooth_l1_loss_backward
    trace unfold_backward isin.Scalar_Tensor isin.Tensor_Scalar _fused_dropout
"""


def decomposed(name: str, *args: Any, **kwargs: Any) -> Any:
    return decomposition_table[op_named(name)](*args, **kwargs)


for _name in _OPS.split():
    rule(_name)(functools.partial(decomposed, _name))


@rule("nll_loss2d_forward")
def nll_loss2d(*args: Any) -> list[torch.Tensor]:
    """Eager's losses are contiguous however the target lies, and callers `view` them."""
    return [each.contiguous() for each in decomposed("nll_loss2d_forward", *args)]
