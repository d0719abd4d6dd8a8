"""Lets `nn.SyncBatchNorm` train on the device. It accepts only GPUs, and uses their own ops."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_xla._training import batch_norm


def apply() -> None:
    forward = nn.SyncBatchNorm.forward

    @functools.wraps(forward)
    def forward_on_xla_too(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if not (input.device.type == "xla" and self.training and dist.is_initialized()):
            return forward(self, input)
        self._check_input_dim(input)
        self._check_non_zero_input_channels(input)

        def total(own: Tensor) -> Tensor:
            result = own.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(result, group=self.process_group)
            return result

        return batch_norm.across_ranks(self, input, total)

    nn.SyncBatchNorm.forward = forward_on_xla_too  # type: ignore[method-assign]
