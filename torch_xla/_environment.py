"""Reads and sets environment variables."""

import contextlib
import os
from collections.abc import Iterator, Mapping


def read_int(name: str, default: int, lowest: int = 0, below: int | None = None) -> int:
    """The variable as a whole number. An empty one counts as unset."""
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if text.isascii() and text.isdigit():
        number = int(text)
        if number >= lowest and (below is None or number < below):
            return number
    allowed = f"of at least {lowest}" if below is None else f"from {lowest} to {below - 1}"
    raise ValueError(f"{name} is {text!r}, but must be a whole number {allowed}")


def read_flag(name: str, default: bool) -> bool:
    return bool(read_int(name, int(default), below=2))


@contextlib.contextmanager
def overridden(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
