"""Submits pending collectives before a process group is made.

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
