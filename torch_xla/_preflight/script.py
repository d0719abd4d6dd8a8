"""Runs a user's script on pretended devices, without letting it save their made-up numbers."""

import os
import runpy
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.distributed import distributed_c10d

from torch_xla._extension import _C
from torch_xla._preflight.recording import Stop
from torch_xla._torch_patches import after_import


def _stopping(name: str, save: Callable[..., Any]) -> Callable[..., Any]:
    def save_unless_started(*args: Any, **kwargs: Any) -> Any:
        if _C.is_started():
            raise Stop(f"the script called {name}, which would have saved made-up numbers")
        return save(*args, **kwargs)

    return save_unless_started


def _guard(module_name: str, *names: str) -> None:
    def change(module: ModuleType) -> None:
        for name in names:
            setattr(module, name, _stopping(f"{module_name}.{name}", getattr(module, name)))

    after_import.change(module_name, change)


def _keep_checkpoints(event: str, args: tuple[Any, ...]) -> None:
    """A script may open its checkpoint, and so empty it, before it calls `torch.save`."""
    empties = event == "open" and args[2] & os.O_TRUNC and not isinstance(args[0], int)
    if empties and Path(path := os.fsdecode(args[0])).is_file() and zipfile.is_zipfile(path):
        raise Stop(f"the script would have overwritten {path}")


class _LoneGloo(distributed_c10d.ProcessGroupGloo):
    def __init__(self, store: Any, rank: int, size: int, *args: Any, **kwargs: Any) -> None:
        if size > 1:
            raise RuntimeError("preflight cannot pretend the other ranks of a gloo group")
        super().__init__(store, rank, size, *args, **kwargs)


def run(script: Path, arguments: Sequence[str]) -> None:
    _guard("torch", "save")
    _guard("safetensors.torch", "save_file", "save_model")
    _guard("torch.distributed.checkpoint.state_dict_saver", "save", "async_save")
    sys.addaudithook(_keep_checkpoints)
    vars(distributed_c10d)["ProcessGroupGloo"] = _LoneGloo
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.absolute().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as leaving:
        if leaving.code:
            raise
