"""The key-value stores through which ranks meet and process groups are set up."""

import functools
import os
import secrets
import socket
from datetime import timedelta

import torch.distributed as dist

from torch_xla._extension import core
from torch_xla._job import places
from torch_xla._job.places import Place

_LOOPBACK = "127.0.0.1"

# Peers may use a store until its server's process ends.
_at_master: dict[int, dist.Store] = {}


def at_master(place: Place, timeout: timedelta) -> dist.Store:
    """torchrun's store, or else one that rank 0 serves at MASTER_ADDR and MASTER_PORT."""
    if os.getpid() not in _at_master:
        serves = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        host, port = places.master_address()
        _at_master[os.getpid()] = dist.TCPStore(
            host, port, is_master=serves, timeout=timeout, wait_for_workers=False, multi_tenant=True
        )
    return _at_master[os.getpid()]


@functools.cache
def _serve_on_loopback(pid: int) -> dist.TCPStore:
    # Left to itself, a TCPStore listens on every interface.
    with socket.create_server((_LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
        return dist.TCPStore(
            _LOOPBACK,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


def for_process_group(place: Place, timeout: timedelta) -> dist.Store:
    """An empty store, whatever earlier groups or attempts have left. All ranks call this."""
    if place.world_size == 1:
        return dist.HashStore()
    shared = _at_master.get(os.getpid())
    offer = b""
    if place.rank == 0:
        port = 0 if shared else _serve_on_loopback(os.getpid()).port
        offer = f"{port} {secrets.token_hex(8)}".encode()
    everyone = range(place.world_size)
    chosen_port, prefix = core.rendezvous("init_process_group", offer, everyone)[0].decode().split()
    store = shared or dist.TCPStore(_LOOPBACK, int(chosen_port), timeout=timeout)
    return dist.PrefixStore(prefix, store)
