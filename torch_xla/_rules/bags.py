"""`embedding_bag` and its gradients."""

import torch
from torch import Tensor

from torch_xla._rules.registry import checked, rule, widened

aten = torch.ops.aten
_SUM, _MEAN, _MAX = range(3)


@rule("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding_row: int,
) -> list[Tensor] | None:
    count = offsets.numel() - include_last_offset
    is_plain = table.dim() == 2 and indices.dim() == offsets.dim() == 1 and count > 0
    if not is_plain or not table.is_floating_point() or offsets.is_floating_point():
        return None
    if weights is not None and (
        mode != _SUM or weights.dtype != table.dtype or weights.shape != indices.shape
    ):
        return None
    size = len(indices)
    is_valid = (offsets[0] == 0) & (offsets[-1] <= size) & (offsets[1:] >= offsets[:-1]).all()
    message = "embedding_bag: offsets must start at 0 and ascend within the length of the input"
    places = torch.arange(size, device=table.device)
    starts = checked(offsets, is_valid, message)[:count].long()
    opened = places.new_zeros(size + 1).index_add_(0, starts, torch.ones_like(starts))
    bag_of = opened[:size].cumsum(0) - 1
    # Padding goes into one more bag, which is dropped.
    bags = torch.where(indices == padding_row, count, bag_of)
    sizes = bags.new_zeros(count + 1).index_add_(0, bags, torch.ones_like(bags))[:count]
    rows = widened(table.index_select(0, indices))
    pooled, sources = rows.new_zeros(count + 1, rows.shape[1]), sizes
    if mode == _MAX and size > 0:
        targets = bags[:, None].expand_as(rows)
        pooled.scatter_reduce_(0, targets, rows, "amax", include_self=False)
        winners = torch.where(rows == pooled[bags], places[:, None], size - 1)
        first = torch.full_like(pooled, size - 1, dtype=torch.int64)
        sources = indices[first.scatter_reduce_(0, targets, winners, "amin")[:count]]
    elif mode == _MAX:
        sources = torch.zeros_like(pooled[:count], dtype=torch.int64)
    else:
        pooled.index_add_(0, bags, rows if weights is None else rows * weights[:, None])
    pooled = pooled[:count] / sizes.clamp(min=1)[:, None] if mode == _MEAN else pooled[:count]
    return [pooled.to(table.dtype), bag_of, sizes, sources]


@rule("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    sources: Tensor,
    row_count: int,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_row: int,
) -> Tensor | None:
    if scale_by_frequency or bag_of.shape != indices.shape:
        return None
    slopes = widened(grad)
    if mode == _MAX:
        table = slopes.new_zeros(row_count, grad.shape[1])
        table.scatter_add_(0, sources.long(), torch.where(sizes[:, None] > 0, slopes, 0))
        return table.to(grad.dtype)
    rows = (slopes / sizes.clamp(min=1)[:, None] if mode == _MEAN else slopes)[bag_of]
    if weights is not None:
        rows = rows * weights[:, None]
    add_up = aten.embedding_sparse_backward if sparse else aten.embedding_dense_backward
    gradient: Tensor = add_up(rows, indices, row_count, padding_row, False)
    return gradient.to(grad.dtype)


@rule("_embedding_bag_per_sample_weights_backward")
def embedding_bag_weights_backward(
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of: Tensor,
    mode: int,
    padding_row: int,
) -> Tensor | None:
    if bag_of.shape != indices.shape:
        return None
    slopes = (widened(grad)[bag_of] * table[indices]).sum(1)
    return slopes.masked_fill(indices == padding_row, 0).to(grad.dtype)
