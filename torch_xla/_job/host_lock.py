"""A lock among the ranks of a host, however they were started.

It is a name in the abstract socket namespace, so its holder's death frees it and leaves no file.
"""

import contextlib
import errno
import hashlib
import os
import socket
import threading
import time
from collections.abc import Iterator

from torch_xla._extension import _C
from torch_xla._job import membership

_this_thread = threading.local()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Reentrant."""
    if getattr(_this_thread, "holds", False):
        yield
        return
    _C.submit_effects()  # The holder may be waiting for one.
    job = hashlib.sha256(membership.place().job.encode()).hexdigest()[:16]
    with socket.socket(socket.AF_UNIX) as name:
        while not _claim(name, f"\0lockstep/{os.geteuid()}/{job}/lock"):
            time.sleep(0.02)
        _this_thread.holds = True
        try:
            yield
        finally:
            _this_thread.holds = False


def _claim(name: socket.socket, address: str) -> bool:
    try:
        name.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
