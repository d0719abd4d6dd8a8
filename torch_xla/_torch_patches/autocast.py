"""Gives other libraries' ops, such as torchvision's, a rule under `torch.autocast('xla')`.

They register one for CUDA and the CPU alone.
"""

import functools
from typing import Any

import torch

from torch_xla._extension import _C


def apply() -> None:
    enter = torch.autocast.__enter__

    @functools.wraps(enter)
    def enter_with_all_ops(self: Any) -> Any:
        if self.device == "xla":
            _C.adopt_autocast_ops()
        return enter(self)

    torch.autocast.__enter__ = enter_with_all_ops  # type: ignore[method-assign]
