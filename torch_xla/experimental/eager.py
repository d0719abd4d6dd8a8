"""Where upstream defines eager mode."""

from torch_xla.experimental import eager_mode, eager_mode_context, is_eager_mode

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]
