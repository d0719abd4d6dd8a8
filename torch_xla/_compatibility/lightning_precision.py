"""Makes Lightning's `bf16-true` and `16-true` train in 16 bits, as they do on other devices.

For XLA, Lightning only sets a variable that asks for every float32 to be held in 16 bits.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch_xla._torch_patches import after_import

_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_CONVERSIONS = (
    "convert_input",
    "convert_module",
    "convert_output",
    "forward_context",
    "module_init_context",
    "tensor_init_context",
)


def _convert_as_half_precision(module: ModuleType) -> None:
    def choosing(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def convert(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self.precision == "32-true":
                return plain(self, *args, **kwargs)
            half = importlib.import_module(".half", module.__package__)
            return getattr(half.HalfPrecision(self.precision), name)(*args, **kwargs)

        return convert

    plugin = module.XLAPrecision
    for name in _CONVERSIONS:
        setattr(plugin, name, choosing(name, getattr(plugin, name)))


def register() -> None:
    for package in _PACKAGES:
        after_import.change(f"{package}.plugins.precision.xla", _convert_as_half_precision)
