"""A fake data source, and typed environment variables."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any


class SampleGenerator:
    """Yields the same `data` `sample_count` times, in each pass."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data = data
        self._sample_count = sample_count

    def __len__(self) -> int:
        return self._sample_count

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self._data, self._sample_count)


def getenv_as(name: str, type: Callable[[str], Any], defval: Any = None) -> Any:
    """A bool is written as an integer."""
    if (text := os.environ.get(name)) is None:
        return defval
    try:
        return bool(int(text)) if type is bool else type(text)
    except ValueError as error:
        raise ValueError(f"{name} is {text!r}: {error}") from None
