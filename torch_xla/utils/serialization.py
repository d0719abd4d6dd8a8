"""Saving and loading, as one plain PyTorch file.

Upstream puts each tensor in a file of its own, under `<path>.tensors`. Those checkpoints load too.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from torch_xla._training import nested, saving


@dataclasses.dataclass
class TensorReference:
    """Stands for a tensor in a checkpoint that upstream wrote."""

    tid: int


def save(
    data: Any, path: str | os.PathLike[str], master_only: bool = True, global_master: bool = False
) -> None:
    saving.save(data, path, master_only, global_master)


def load(path: str | os.PathLike[str]) -> Any:
    """With its tensors on the CPU. Like `torch.load`, it refuses classes that it does not know."""
    with torch.serialization.safe_globals([TensorReference]):
        data = torch.load(path, map_location="cpu")

    def fetch(reference: TensorReference) -> Any:
        return torch.load(Path(f"{path}.tensors", f"tensor_{int(reference.tid)}.pt"), "cpu")

    return nested.map_leaves(data, TensorReference, fetch)
