"""Loads the C++ core, or says how to get one that suits this torch and this system."""

import re

import torch

from torch_xla._extension import _built_for

_REBUILD = (
    "Rebuild it with `pip install scikit-build-core cmake ninja && pip install "
    "--no-build-isolation --no-deps --no-cache-dir --force-reinstall SOURCE`, where SOURCE is its "
    "folder or git URL"
)
# Rebuilding would not help: the same compiler would ask for the same library.
_UPDATE_LIBSTDCXX = (
    "This Python loads a libstdc++ older than the compiler's. Under conda, run `conda update -c "
    "conda-forge libstdcxx-ng`, or set `LD_PRELOAD=$(c++ -print-file-name=libstdc++.so.6)`"
)

if torch.__version__.split(".")[:2] != _built_for.TORCH.split("."):
    raise ImportError(
        f"torch_xla was built for torch {_built_for.TORCH}, but torch {torch.__version__} is "
        f"installed. {_REBUILD}, or run `pip install 'torch=={_built_for.TORCH}.*'`."
    )

try:
    import torch_xla._extension._C as _C
except ImportError as error:
    remedy = _UPDATE_LIBSTDCXX if re.search("GLIBCXX_|CXXABI_", str(error)) else _REBUILD
    raise ImportError(f"torch_xla could not load its core: {error}. {remedy}.") from error

__all__ = ["_C"]
