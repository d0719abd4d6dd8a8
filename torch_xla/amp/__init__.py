"""Mixed precision. `torch.autocast('xla')` and `torch.amp.GradScaler('xla')` work as well."""

import warnings

import torch

from torch_xla.amp import syncfree

__all__ = ["autocast", "syncfree"]


class autocast(torch.autocast):  # noqa: N801
    """`torch.autocast('xla')` in bfloat16."""

    def __init__(
        self,
        device: torch.device | str,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        if dtype not in (None, torch.bfloat16):
            warnings.warn(f"autocast is disabled: it takes bfloat16, not {dtype}", stacklevel=2)
            enabled = False
        super().__init__("xla", torch.bfloat16, enabled, cache_enabled)
