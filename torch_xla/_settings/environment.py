"""Reads and sets environment variables. A value loses its outer spaces; empty means unset."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

Options = dict[str, bool | int | float | str | list[int]]

_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True)
_FLAGS |= dict.fromkeys(("0", "false", "no", "off"), False)


def exists(name: str) -> bool:
    """Even if it is empty."""
    return name in os.environ


def read_text(name: str) -> str:
    return os.environ.get(name, "").strip()


def read_all() -> dict[str, str]:
    return {name: read_text(name) for name in os.environ}


def read_int(name: str, default: int, lowest: int = 0, below: int | None = None) -> int:
    if not (text := read_text(name)):
        return default
    if text.isascii() and text.isdigit():
        number = int(text)
        if number >= lowest and (below is None or number < below):
            return number
    allowed = f"of at least {lowest}" if below is None else f"from {lowest} to {below - 1}"
    raise ValueError(f"{name} is {text!r}, but must be a whole number {allowed}")


def read_flag(name: str, default: bool) -> bool:
    text = read_text(name)
    if text and text.lower() not in _FLAGS:
        raise ValueError(f"{name} is {text!r}, but must be 0 or 1")
    return _FLAGS.get(text.lower(), default)


def read_choice(name: str, choices: Sequence[str]) -> str:
    """In any letter case. The first is the default."""
    text = read_text(name)
    if text and text.lower() not in choices:
        raise ValueError(f"{name} is {text!r}, but must be one of {', '.join(choices)}")
    return text.lower() or choices[0]


def read_path(name: str) -> Path | None:
    text = read_text(name)
    return Path(text).expanduser().absolute() if text else None


def read_options(name: str, takes_lists: bool = False) -> Options:
    def is_option(value: object) -> bool:
        if isinstance(value, list):
            return takes_lists and all(isinstance(each, int) for each in value)
        return isinstance(value, int | float | str)

    text = read_text(name) or "{}"
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict) or not all(map(is_option, options.values())):
        kinds = "booleans, numbers and strings" + ", or lists of whole numbers" * takes_lists
        raise ValueError(f"{name} is {text!r}, but must be a JSON object of {kinds}")
    return options


def update(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


def set_default(name: str, value: str) -> None:
    os.environ.setdefault(name, value)


def add_flag(name: str, flag: str, value: str) -> None:
    """To a variable that holds a command line, unless it has that flag."""
    if flag not in (flags := read_text(name)):
        os.environ[name] = f"{flags} {flag}={value}".strip()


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
