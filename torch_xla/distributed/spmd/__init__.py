"""Sharding by the compiler; see docs/sharding.md."""

from torch_xla.distributed.spmd.api import auto_policy, xla_distribute_module, xla_distribute_tensor
from torch_xla.distributed.spmd.xla_sharded_tensor import XLAShard, XLAShardedTensor
from torch_xla.distributed.spmd.xla_sharding import *  # noqa: F403
from torch_xla.distributed.spmd.xla_sharding import __all__ as _sharding_names

__all__ = ["XLAShard", "XLAShardedTensor", "auto_policy"]
__all__ += ["xla_distribute_module", "xla_distribute_tensor", *_sharding_names]
