"""Memory in which a rank keeps its last collective, for the launcher to read after any death."""

import contextlib
import mmap
import os
from pathlib import Path

from torch_xla._extension import _C

_BYTES = 1024


class Board:
    def __init__(self) -> None:
        # Pythons built for an old glibc, as conda's are, have no os.memfd_create.
        self._descriptor = _C.create_memory(_BYTES)
        self.address = Path(f"/proc/{os.getpid()}/fd/{self._descriptor}")

    def read(self) -> str:
        text = os.pread(self._descriptor, _BYTES, 0).partition(b"\0")[0].decode(errors="replace")
        if text.count("\t") < 2:
            return "none yet"
        state, _, rest = text.partition("\t")
        call, _, line = rest.rpartition("\t")
        return f"{state} {call}" + f", from {line}" * bool(line)

    def shows_failure(self) -> bool:
        return self.read().startswith("failed")

    def close(self) -> None:
        os.close(self._descriptor)


def keep(address: Path) -> None:
    """In the rank. Where it may not open its launcher's files, the table only has a gap."""
    with contextlib.suppress(OSError), address.open("r+b") as file:
        _C.set_board(mmap.mmap(file.fileno(), _BYTES))
