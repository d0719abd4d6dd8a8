"""Cuts after an optimizer step in a loop that never syncs, so that its programs repeat."""

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_xla._extension import core


def _end_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        core.end_step()


def apply() -> None:
    register_optimizer_step_post_hook(_end_step)
