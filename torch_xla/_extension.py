"""Loads the C++ core, after checking that it was built for the installed torch."""

import torch

from torch_xla import _built_for

if torch.__version__.split(".")[:2] != _built_for.TORCH.split("."):
    raise ImportError(
        f"torch_xla was built for torch {_built_for.TORCH}, but torch {torch.__version__} is "
        "installed. Rebuild it with `pip install scikit-build-core cmake ninja && pip install "
        "--no-build-isolation --no-deps --no-cache-dir --force-reinstall SOURCE`, where SOURCE is "
        f"its folder or git URL, or run `pip install 'torch=={_built_for.TORCH}.*'`."
    )

from torch_xla import _lockstep as core

__all__ = ["core"]
