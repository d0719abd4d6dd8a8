"""PyTorch's own GRU serves."""

from torch.nn import GRU

__all__ = ["GRU"]
