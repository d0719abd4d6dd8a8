"""The calling thread's place in its job, as constants for torch.compile."""

from torch_xla._device.dynamo import constant_when_traced
from torch_xla._job import membership


@constant_when_traced
def world_size() -> int:
    return membership.place().world_size


@constant_when_traced
def rank() -> int:
    return membership.place().rank


@constant_when_traced
def local_rank() -> int:
    return membership.place().local_rank
