"""The two of upstream's Pallas kernels that training uses, in PyTorch's own ops."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from torch_xla._compatibility import absent
from torch_xla.distributed.spmd.mesh import Mesh, PartitionSpec, given_or_global
from torch_xla.distributed.spmd.xla_sharding import Tiled

__getattr__ = absent.refusing(
    __name__, {"*": "Use scaled_dot_product_attention, flex_attention or grouped_mm."}
)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: Tensor | None = None,
    partition_spec: PartitionSpec | None = None,
    mesh: Mesh | None = None,
) -> Tensor:
    """`ab` is added to the scores before they are scaled. Positions attend within their segment."""
    if partition_spec is not None:
        mesh = given_or_global(mesh, "flash_attention")
        q, k, v = (Tiled.apply(x, mesh.tiling(partition_spec, x.shape)) for x in (q, k, v))
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError("flash_attention: give both q_segment_ids and kv_segment_ids, or neither")
    if ab is None and q_segment_ids is None:
        return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=sm_scale)
    is_seen = q.new_ones(q.size(-2), k.size(-2), dtype=torch.bool)
    is_seen = is_seen.tril() if causal else is_seen
    if q_segment_ids is not None and kv_segment_ids is not None:
        is_seen = is_seen & (q_segment_ids[:, None, :, None] == kv_segment_ids[:, None, None, :])
    mask = is_seen if ab is None else torch.where(is_seen, ab * sm_scale, -torch.inf).to(q.dtype)
    return scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=sm_scale)


def gmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: object = None,
    transpose_rhs: bool = False,
) -> Tensor:
    ends = group_sizes.to(lhs.device).cumsum(0, dtype=torch.int32)
    return torch._grouped_mm(lhs, rhs.mT if transpose_rhs else rhs, ends)
