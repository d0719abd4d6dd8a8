"""Runs backward passes on the calling thread once the device is in use, and marks their ends.

Autograd starts a thread for each device at its first backward pass, and then refuses to work in a
forked child. So that importing torch_xla does not cause that, the device is not counted until the
runtime starts, and may therefore have no thread. Staying on the caller's also lets Ctrl-C end a
backward pass that waits for a peer.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla._extension import _C


def _is_whole_pass_on_device(roots: Sequence[Any]) -> bool:
    """Reentrant checkpointing runs passes within a pass."""
    is_outermost = torch._C._current_graph_task_id() == -1
    return is_outermost and any(getattr(root, "is_xla", False) for root in roots)


def apply() -> None:
    run_backward = torch.autograd.graph._engine_run_backward

    @functools.wraps(run_backward)
    def on_calling_thread(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not _C.is_started():
            return run_backward(roots, *args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            gradients = run_backward(roots, *args, **kwargs)
        if kwargs.get("accumulate_grad") and _is_whole_pass_on_device(roots):
            _C.end_backward()
        return gradients

    for module in (torch.autograd, torch.autograd.graph):
        vars(module)["_engine_run_backward"] = on_calling_thread
