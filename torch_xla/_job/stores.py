"""The key-value stores through which ranks meet and process groups are set up."""

import os
import secrets
from datetime import timedelta

from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from torch_xla._extension import _C
from torch_xla._settings import places
from torch_xla._settings.places import Place

# Peers may use a store until its server's process ends.
_at_master: dict[int, Store] = {}


def at_master(place: Place, timeout: timedelta) -> Store:
    """torchrun's store, or else one that rank 0 serves at MASTER_ADDR and MASTER_PORT."""
    if os.getpid() not in _at_master:
        serves = place.rank == 0 and not places.agent_serves_store()
        host, port = places.master_address()
        _at_master[os.getpid()] = TCPStore(
            host, port, is_master=serves, timeout=timeout, wait_for_workers=False, multi_tenant=True
        )
    return _at_master[os.getpid()]


def of_host(timeout: timedelta) -> Store:
    """For a job on one host. It needs no server, so nothing listens and any rank may exit first."""
    store = FileStore(f"/proc/self/fd/{_C.shared_file()}", -1)
    store.set_timeout(timeout)
    return store


def for_process_group(place: Place, timeout: timedelta) -> Store:
    """An empty store, whatever earlier groups or attempts have left. All ranks call this."""
    store = _at_master.get(os.getpid()) or of_host(timeout)
    offer = secrets.token_hex(8).encode()
    prefix = _C.rendezvous("init_process_group", offer, range(place.world_size))[0]
    return PrefixStore(prefix.decode(), store)
