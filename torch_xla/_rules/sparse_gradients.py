"""The gradients of `sparse=True` embeddings, which are dense here.

An optimizer for sparse gradients must leave alone the rows that were not looked up. Those hold
-0.0, which no sum of gradients gives, and which survives accumulating, scaling and an all-reduce.
"""

import torch
from torch import Tensor

from torch_xla._rules.registry import kernel


def mark_absent_rows(gradient: Tensor, indices: Tensor, padding_row: int) -> Tensor:
    is_present = gradient.new_zeros(len(gradient), dtype=torch.bool)
    is_present.index_fill_(0, indices.flatten().long(), True)
    if padding_row >= 0:
        is_present[padding_row] = False
    return torch.where(is_present[:, None], gradient, -0.0)


def present_rows(gradient: Tensor) -> Tensor:
    """Adding to a zeroed gradient erases the marks. Then a row of zeros counts as absent."""
    rows = gradient.reshape(len(gradient), -1)
    is_zero = (rows == 0).all(1)
    is_marked = is_zero & rows.signbit().all(1)
    is_absent = torch.where(is_marked.any(), is_marked, is_zero)
    return ~is_absent.view(-1, *[1] * (gradient.dim() - 1))


@kernel("embedding_sparse_backward", above_autograd=True)
def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding_row: int, scale_by_frequency: bool
) -> Tensor:
    dense = torch.ops.aten.embedding_dense_backward(
        grad, indices, rows, padding_row, scale_by_frequency
    )
    return mark_absent_rows(dense, indices, padding_row)


@kernel("_gather_sparse_backward", above_autograd=True)
def gather_backward(x: Tensor, dim: int, index: Tensor, grad: Tensor) -> Tensor:
    return grad.new_zeros(x.shape).scatter_add(dim, index, grad)
