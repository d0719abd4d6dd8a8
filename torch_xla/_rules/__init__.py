"""Lowerings for the long tail of ops, written on tensors in terms of other ops.

A rule takes an op's arguments and returns its results. It serves the functional, in-place and
`out=` forms. If it returns None or raises, the CPU fallback computes the op or gives eager's error.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_xla._extension import _C
from torch_xla._rules import (  # noqa: F401  (Importing one fills the registry.)
    bags,
    compositions,
    ctc,
    decompositions,
    distances,
    experts,
    fractional_pooling,
    gpu_ops,
    grid_sampling,
    histograms,
    linear_algebra,
    loss_scaling,
    margin_losses,
    patches,
    products,
    quantisation,
    rare_functions,
    registry,
    resampling,
    segments,
)

_running = threading.local()
_library = torch.library.Library("aten", "IMPL")


def _guarded(name: str, rule: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        # A decomposition may end in the very op that it stands for.
        if getattr(_running, name, False):
            return None
        setattr(_running, name, True)
        try:
            with torch._C.DisableTorchFunction():
                results = rule(*args, **kwargs)
        except (RuntimeError, AssertionError, ArithmeticError, LookupError, TypeError, ValueError):
            return None
        finally:
            setattr(_running, name, False)
        if results is None or results is NotImplemented:
            return None
        return [results] if isinstance(results, torch.Tensor) else list(results)

    return run


def register() -> None:
    for name, rule in registry.RULES.items():
        _C.add_rule(name, _guarded(name, rule))
    for (name, key), kernel in registry.KERNELS.items():
        _library.impl(name, kernel, key)
