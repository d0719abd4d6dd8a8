"""One setting for all float32 products and convolutions on an accelerator."""

from torch_xla._extension import _C

_PRECISIONS = ("default", "high", "highest")


def set_mat_mul_precision(precision: str) -> None:
    """From now on this holds, whatever PyTorch's switches for TensorFloat-32 say."""
    if (name := str(precision).strip().lower()) not in _PRECISIONS:
        raise ValueError(f"the precision is {precision!r}, but must be one of {_PRECISIONS}")
    _C.override_precision(getattr(_C.Precision, name.upper()))


def get_mat_mul_precision() -> str:
    return _C.product_precision().name.lower()
