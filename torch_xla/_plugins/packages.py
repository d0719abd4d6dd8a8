"""Finds the files of installed packages. Importing one could load its plugin or set variables."""

import importlib.util
from pathlib import Path


def folders_of(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def find_file(package: str, *names: str) -> Path | None:
    """The first of `names` that the package has."""
    paths = (folder / name for name in names for folder in folders_of(package))
    return next(filter(Path.is_file, paths), None)
