"""Finds out, through a store, which ranks share a host, and connects the hosts with Gloo."""

import bisect
import contextlib
import dataclasses
import ipaddress
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch._C._distributed_c10d import Backend, PrefixStore, Store

from torch_xla._extension import _C
from torch_xla._settings import places
from torch_xla._settings.places import Place

_REPORT_AFTER_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Layout:
    place: Place
    # For a job on several hosts: the first rank and the name of each, and the wires between them.
    starts: Sequence[int] = ()
    names: Sequence[str] = ()
    wires: Sequence[Backend] = ()


def meet(
    store: Store,
    rank: int,
    world_size: int,
    timeout: timedelta,
    first_local_rank: int | None = None,
) -> Layout:
    """Every rank calls this. Only consecutive ranks count as sharing a host."""
    host = _machine_identity() if first_local_rank is None else str(first_local_rank)
    card = f"{host} {_address_towards(places.master_address()[0])} {socket.gethostname()}"
    job, cards = _exchange(PrefixStore("lockstep", store), rank, world_size, card, timeout)
    hosts, addresses, names = zip(*(each.split(" ", 2) for each in cards), strict=True)
    starts = [i for i in range(world_size) if i == 0 or hosts[i] != hosts[i - 1]]
    index = bisect.bisect_right(starts, rank) - 1
    first, end = [*starts, world_size][index : index + 2]
    place = Place(job, rank, world_size, rank - first, end - first, index)
    if len(starts) == 1:
        return Layout(place)
    named = [f"{names[rank]} ({addresses[rank]})" for rank in starts]
    return Layout(place, starts, named, _connect_gloo(store, place, addresses, timeout))


def wait_for_all(store: Store, place: Place, timeout: timedelta) -> None:
    """Each rank asks the store one thing at a time, unless it has to say who is absent."""
    store.set(f"arrived/{place.rank}", "")
    store.add("arrivals", 1)
    _wait(
        lambda: store.add("arrivals", 0) >= place.world_size,
        lambda: [i for i in range(place.world_size) if not store.check([f"arrived/{i}"])],
        place.rank,
        timeout,
    )


def _machine_identity() -> str:
    """The same for processes that can reach each other's abstract sockets."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/net').stat().st_ino}/{os.geteuid()}"


def _address_towards(host: str) -> str:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # This chooses a route, and sends nothing.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise RuntimeError(f"cannot reach {host!r} ({error}). Check MASTER_ADDR.") from error


def _exchange(
    store: Store, rank: int, world_size: int, card: str, timeout: timedelta
) -> tuple[str, list[str]]:
    """Returns a name for the job, and every rank's card.

    A store can outlive a failed attempt. So each rank asks rank 0 for the name under a fresh
    key, and cards are filed under that name.
    """
    job, request = secrets.token_hex(8), secrets.token_hex(8)
    if rank > 0:
        store.set(f"request/{rank}", request)
        _wait(lambda: store.check([request]), lambda: [0], rank, timeout)
        job = store.get(request).decode()
    keys = [f"{job}/{each}" for each in range(world_size)]
    store.set(keys[rank], card)
    absent = list(range(world_size))

    def find_absent() -> list[int]:
        absent[:] = [each for each in absent if not store.check([keys[each]])]
        for each in absent:
            if rank == 0 and store.check([f"request/{each}"]):
                store.set(store.get(f"request/{each}").decode(), job)
        return absent

    _wait(lambda: not find_absent(), lambda: absent, rank, timeout)
    return job, [each.decode() for each in store.multi_get(keys)]


def _wait(
    is_over: Callable[[], bool], find_absent: Callable[[], list[int]], rank: int, timeout: timedelta
) -> None:
    start, reported = time.monotonic(), False
    while not is_over():
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            raise RuntimeError(
                f"rank {rank} cannot complete the start of the job: timed out after {waited:.0f} "
                f"s, because {_C.name_ranks(find_absent())} did not arrive. Check RANK, "
                "WORLD_SIZE and MASTER_ADDR there."
            )
        if waited > _REPORT_AFTER_SECONDS and not reported:
            reported, who = True, _C.name_ranks(find_absent())
            notice = f"rank {rank} has waited {waited:.0f} s for {who} in the start of the job"
            print(f"torch_xla: {notice}", file=sys.stderr)
        time.sleep(min(0.01 + waited / 20, 0.5))


def _gloo_device(**where: str) -> object:
    """Its thread inherits a policy under which waking it preempts nobody.

    It spins while a sender holds the connection's lock, and would keep that sender off their core.
    """

    def create() -> object:
        with contextlib.suppress(OSError):  # Some sandboxes have one policy alone.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return dist.ProcessGroupGloo.create_device(**where, lazy_init=False)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(create).result()


def _connect_gloo(
    store: Store, place: Place, addresses: Sequence[str], timeout: timedelta
) -> list[Backend]:
    """A receive from any rank needs all connections from the start."""
    if interface := places.network_interface():
        device = _gloo_device(interface=interface)
    else:
        address = addresses[place.rank]
        public = [each for each in addresses if not ipaddress.ip_address(each).is_loopback]
        # On the master's own host, its name often resolves to loopback.
        if public and address not in public:
            address = _address_towards(public[0])
        device = _gloo_device(hostname=address)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = [device], timeout, 1
    keys = (PrefixStore(f"lockstep/{place.job}/{use}", store) for use in ("calls", "memos"))
    return [dist.ProcessGroupGloo(each, place.rank, place.world_size, options) for each in keys]
