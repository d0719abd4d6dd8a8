"""Where upstream defines it, and so what its pickles name."""

from torch_xla.amp.syncfree import SGD

__all__ = ["SGD"]
