"""Runs backward passes on the calling thread once the device is in use.

Autograd starts a thread for each device at its first backward pass, and then refuses to work in a
forked child. So that importing torch_xla does not cause that, the device is not counted until the
runtime starts, and may therefore have no thread. Staying on the caller's also lets Ctrl-C end a
backward pass that waits for a peer.
"""

import functools
from typing import Any

import torch

from torch_xla._extension import core


def apply() -> None:
    run_backward = torch.autograd.graph._engine_run_backward

    @functools.wraps(run_backward)
    def on_calling_thread(*args: Any, **kwargs: Any) -> Any:
        if not core.is_started():
            return run_backward(*args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    for module in (torch.autograd, torch.autograd.graph):
        vars(module)["_engine_run_backward"] = on_calling_thread
