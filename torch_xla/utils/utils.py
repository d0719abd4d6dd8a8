"""A fake data source, typed environment variables, and free ports."""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

from torch_xla._compatibility import absent

__getattr__ = absent.refusing(
    __name__,
    {
        """Cleaner FnDataGenerator LazyProperty TimedScope TmpFolder as_list eprint get_print_fn
        list_copy_append null_print parallel_work shape timed""": "Use Python's standard library.",
        """DataWrapper flatten_nested_tuple for_each_instance
        for_each_instance_rewrite""": "Use torch.utils._pytree, or xm.ToXlaTensorArena.",
    },
)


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


def check_env_flag(name: str, default: str = "") -> bool:
    return os.environ.get(name, default).strip().upper() in ("1", "ON", "TRUE", "Y", "YES")


def get_free_tcp_ports(count: int = 1) -> list[int]:
    with contextlib.ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]
