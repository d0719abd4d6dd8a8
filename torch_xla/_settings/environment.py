"""Reads and sets environment variables.

A value loses its outer spaces and quotes, and an empty one is unset.
"""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path

Options = dict[str, bool | int | float | str | list[int]]

_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True)
_FLAGS |= dict.fromkeys(("0", "false", "no", "off"), False)

# Longer times overflow the clocks' count of nanoseconds, here or in PyTorch.
FOREVER = timedelta(days=365 * 50)
_NEVER = ("never", "none", "off", "false", "no")


def exists(name: str) -> bool:
    """Even if it is empty."""
    return name in os.environ


def read_text(name: str) -> str:
    text = os.environ.get(name, "").strip()
    quoted = re.fullmatch(r"""(["'])([^"']*)\1""", text)
    return quoted[2].strip() if quoted else text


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


def bounded(timeout: timedelta) -> timedelta:
    """No time at all, or less, stands for no limit."""
    return timeout if timedelta(0) < timeout < FOREVER else FOREVER


def read_timeout(name: str, default_seconds: float) -> timedelta:
    text = read_text(name)
    try:
        seconds = 0 if text.lower() in _NEVER else float(text or default_seconds)
        return bounded(timedelta(seconds=min(max(seconds, 0), FOREVER.total_seconds())))
    except ValueError:
        raise ValueError(f"{name} is {text!r}, but must be a number of seconds, or never") from None


def read_flag(name: str, default: bool) -> bool:
    text = read_text(name)
    if text and text.lower() not in _FLAGS:
        raise ValueError(f"{name} is {text!r}, but must be 0 or 1")
    return _FLAGS.get(text.lower(), default)


def is_on(name: str) -> bool:
    return _FLAGS.get(read_text(name).lower(), False)


def read_choice(name: str, choices: Sequence[str]) -> str:
    """In any letter case. The first is the default."""
    text = read_text(name)
    if text and text.lower() not in choices:
        raise ValueError(f"{name} is {text!r}, but must be one of {', '.join(choices)}")
    return text.lower() or choices[0]


def read_path(name: str) -> Path | None:
    text = os.path.expandvars(read_text(name).removeprefix("file://"))
    return Path(text).expanduser().absolute() if text else None


def read_folder(name: str) -> Path | None:
    """For what a program can do without."""
    text = read_text(name)
    # A URL that has been through Path has one slash.
    if re.match(r"(?!file://)\w+:/", text):
        warnings.warn(
            f"{name} is the URL {text!r}, and is ignored. Give a folder of this machine, such as a "
            "mount of that storage.",
            stacklevel=1,
        )
        return None
    return read_path(name)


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
