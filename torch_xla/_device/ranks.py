"""The calling thread's place in its job, as constants for torch.compile."""

from torch_xla._device.dynamo import constant_when_traced
from torch_xla._job import membership, spmd_mode


@constant_when_traced
def is_one_replica() -> bool:
    """As the whole job is in SPMD mode."""
    return spmd_mode.is_on()


@constant_when_traced
def world_size() -> int:
    return membership.place().world_size


@constant_when_traced
def rank() -> int:
    return membership.place().rank


@constant_when_traced
def local_rank() -> int:
    return membership.place().local_rank
