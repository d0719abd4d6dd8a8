"""The least precision that a program accepts in float32 products. They always have the highest."""

_PRECISIONS = ("default", "high", "highest")
_accepted = ["highest"]


def set_mat_mul_precision(precision: str) -> None:
    if (name := str(precision).strip().lower()) not in _PRECISIONS:
        raise ValueError(f"the precision is {precision!r}, but must be one of {_PRECISIONS}")
    _accepted[0] = name


def get_mat_mul_precision() -> str:
    return _accepted[0]
