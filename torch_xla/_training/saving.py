"""Checkpoints that a crash cannot leave half written."""

import contextlib
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from torch_xla._device import ranks
from torch_xla._training import transfers


def save(
    data: Any,
    file_or_path: str | os.PathLike[str] | IO[bytes],
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    """Saves a CPU copy of `data` as a plain PyTorch file. Not a barrier.

    The writer is the first rank of each host, or of the job if `global_master`, or every rank
    unless `master_only`. A path is replaced only once the new file is complete.
    """
    ordinal = ranks.rank() if global_master else ranks.local_rank()
    writes = ordinal == 0 or not master_only or _is_own_draft(file_or_path)
    data = transfers._maybe_convert_to_cpu(data, convert=writes)
    if not writes:
        return
    if not isinstance(file_or_path, str | os.PathLike):
        torch.save(data, file_or_path)
        return
    path = Path(file_or_path)
    is_special = path.exists() and not path.is_file()
    with path.open("wb") if is_special else _replacement_for(path.resolve()) as file:
        torch.save(data, file)


def _is_own_draft(file: Any) -> bool:
    """Whether `tempfile` made this file for this rank alone, which shows in one of its flags.

    ignite has every rank save to such a file and then rename it to the checkpoint. One that was
    left empty could replace the real one.
    """
    try:
        return bool(fcntl.fcntl(file.fileno(), fcntl.F_GETFL) & os.O_NOFOLLOW)
    except (AttributeError, OSError):
        return False


@contextlib.contextmanager
def _replacement_for(path: Path) -> Iterator[IO[bytes]]:
    draft = f".lockstep-{secrets.token_hex(8)}"
    with contextlib.ExitStack() as cleanup:
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, folder)
        cleanup.callback(path.with_name(draft).unlink, missing_ok=True)
        try:
            # A file with no name vanishes if the process is killed. Not all file systems have them.
            descriptor, is_named = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), False
        except OSError:
            flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
            descriptor, is_named = os.open(path.with_name(draft), flags, 0o666), True
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode))
            os.fsync(descriptor)
            if not is_named:
                os.link(f"/proc/self/fd/{descriptor}", draft, dst_dir_fd=folder)
        path.with_name(draft).replace(path)
        with contextlib.suppress(OSError):
            os.fsync(folder)
