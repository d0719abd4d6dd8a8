"""Submits pending collectives before a process group is made, which needs no help from non-members.

Making a Gloo group waits for its members, and one of them may be waiting for a collective that
this rank has only recorded.
"""

import functools
from typing import Any

from torch.distributed import distributed_c10d

from torch_xla._extension import _C


def apply() -> None:
    make_group = distributed_c10d._new_process_group_helper

    @functools.wraps(make_group)
    def submit_first(*args: Any, **kwargs: Any) -> Any:
        _C.submit_effects()
        return make_group(*args, **kwargs)

    distributed_c10d._new_process_group_helper = submit_first

    # PyTorch takes a backend that can split for NCCL, whose every rank joins in each new group.
    find_source = distributed_c10d._get_split_source

    def unless_ours(*args: Any) -> Any:
        source = find_source(*args)
        return None if source is not None and source.name() == "xla" else source

    distributed_c10d._get_split_source = unless_ours  # type: ignore[assignment]
