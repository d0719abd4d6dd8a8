"""Collectives with gradients, and a batch norm that uses the statistics of all ranks."""

from typing import Any

import torch
from torch import Tensor

from torch_xla import runtime
from torch_xla._compatibility import absent
from torch_xla._training import batch_norm, collectives
from torch_xla._training.collectives import Groups

__getattr__ = absent.refusing(
    __name__,
    {"AllGather AllReduce AllReduceSumLayer distributed_mm": "Use all_reduce and all_gather."},
)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, reduce_type: str, scale: float, groups: Groups) -> Tensor:
        ctx.reduce_type, ctx.scale = reduce_type, scale
        if reduce_type == "mul":
            # Dividing the product by this rank's factor would fail where that is zero.
            members = collectives.own_group(groups, "all_reduce")
            factors = collectives.all_gather(value[None], groups=groups)
            factors[members.index(runtime.global_ordinal())] = 1
            ctx.save_for_backward(factors.prod(0))
        reduced = collectives.all_reduce(reduce_type, value, groups=groups)
        if reduce_type in ("min", "max"):
            ctx.save_for_backward(value == reduced)
        return reduced if scale == 1 else reduced * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        for slope in ctx.saved_tensors:
            grad = grad * slope
        return grad * ctx.scale, None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, dim: int) -> Tensor:
        ctx.dim, ctx.shape = dim, value.shape
        return collectives.all_gather(value, dim).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        size = grad.shape[ctx.dim] // runtime.world_size()
        return grad.narrow(ctx.dim, size * runtime.global_ordinal(), size).reshape(ctx.shape), None


def all_reduce(
    reduce_type: str, value: Tensor, scale: float = 1.0, groups: Groups = None
) -> Tensor:
    """`xm.all_reduce` with the gradient of this rank's result. Backward does not communicate."""
    result: Tensor = _AllReduce.apply(value, reduce_type, scale, groups)
    return result


def all_gather(value: Tensor, dim: int = 0) -> Tensor:
    """`xm.all_gather` with the gradient of this rank's own slice. Backward does not communicate."""
    result: Tensor = _AllGather.apply(value, dim)
    return result


class SyncBatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    """Gives what batch norm gives on the ranks' batches joined. They may differ in size."""

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(num_features, eps, momentum)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm: expected {self.num_features} channels in dim 1, but got shape "
                f"{list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        return batch_norm.across_ranks(self, input, lambda x: collectives.all_reduce("sum", x))
