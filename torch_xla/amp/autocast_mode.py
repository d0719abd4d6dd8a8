"""Where upstream defines `autocast`."""

from torch_xla.amp import autocast

__all__ = ["autocast"]
