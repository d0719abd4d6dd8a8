"""Registers `init_process_group('xla', init_method='xla://')`. Importing torch_xla does it."""

from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Backend, Store, _DistributedBackendOptions
from torch.distributed.rendezvous import register_rendezvous_handler

from torch_xla._compatibility import absent
from torch_xla._extension import _C
from torch_xla._job import membership, spmd_mode, stores
from torch_xla._settings.environment import bounded

__getattr__ = absent.refusing(
    __name__, {"new_xla_process_group": "Use torch.distributed.new_group."}
)

# transformers only imports this name.
ProcessGroupXla = Backend

# All members of a group make it, so each counts to the same number with no communication.
_groups_made: Counter[tuple[int, tuple[int, ...]]] = Counter()


def _refuse_threads() -> None:
    # PyTorch's own tests swap this object for one that is local to each thread.
    is_shared = type(dist.distributed_c10d._world) is dist.distributed_c10d._World
    if membership.replica_count() > 1 and is_shared:
        raise RuntimeError(
            "a process has one default process group, so replicas that are threads cannot each "
            "make one. Use xm.optimizer_step and xm's collectives, which need none."
        )


def _make_backend(group: _DistributedBackendOptions, _: object) -> Backend:
    spmd_mode.refuse("the xla backend", "Use 'gloo' for what the processes exchange themselves.")
    _refuse_threads()
    members = list(group.global_ranks_in_group)
    if not members:
        members = list(range(group.group_size))
        membership.join_as(group.group_rank, group.group_size, group.store)
        # So that one setting covers `xm`'s collectives too.
        if group.timeout != dist.default_pg_timeout:
            _C.set_default_timeout(bounded(group.timeout))
    elif not membership.has_peers() and len(members) < dist.get_world_size():
        raise RuntimeError(
            f"the xla group of ranks {members} cannot be made before all ranks have met. Use "
            "init_method='xla://' or torch_xla.launch."
        )
    else:
        membership.join_as(dist.get_rank(), dist.get_world_size(), group.store)
    # torch does not tell its default apart from a choice of the same length.
    timeout = _C.default_timeout() if group.timeout == dist.default_pg_timeout else group.timeout
    key = (group.group_rank, tuple(group.global_ranks_in_group))
    _groups_made[key] += bool(group.global_ranks_in_group)
    return _C.make_backend(members, group.group_rank, _groups_made[key], bounded(timeout))


def _meet(
    url: str, timeout: timedelta = dist.default_pg_timeout, **_: object
) -> Iterator[tuple[Store, int, int]]:
    _refuse_threads()
    place = membership.join()
    yield stores.for_process_group(place, bounded(timeout)), place.rank, place.world_size


def register() -> None:
    dist.Backend.register_backend("xla", _make_backend, extended_api=True, devices=["cpu", "xla"])
    register_rendezvous_handler("xla", _meet)
