"""A rank's place in its job, as the environment tells it."""

import dataclasses
import os
import socket

from torch_xla._settings.environment import is_on, read_int, read_text

_JOB_VARIABLES = ("LOCKSTEP_JOB", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_NAMES_OF_LOOPBACK = ("localhost", "127.0.0.1", "::1", "[::1]", "0.0.0.0")


@dataclasses.dataclass(frozen=True)
class Place:
    # The same in all ranks of a job, and different for two jobs on one host.
    job: str
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host_index: int = 0


def is_rank() -> bool:
    """Whether something has already made this process a rank: `launch`, torchrun or the user."""
    return bool(read_text("RANK") and read_text("WORLD_SIZE"))


def master_address() -> tuple[str, int]:
    host = read_text("MASTER_ADDR") or "127.0.0.1"
    return host, read_int("MASTER_PORT", 12355, below=1 << 16)


def given_master() -> tuple[str, str]:
    """The address and the port, each empty unless the user has set it."""
    return read_text("MASTER_ADDR"), read_text("MASTER_PORT")


def is_from_launch() -> bool:
    """Whether `launch` started this rank, and not a scheduler or the user."""
    return bool(read_text("LOCKSTEP_JOB"))


def attempt() -> str:
    return read_text("TORCHELASTIC_RESTART_COUNT")


def agent_serves_store() -> bool:
    return is_on("TORCHELASTIC_USE_AGENT_STORE")


def network_interface() -> str:
    return read_text("GLOO_SOCKET_IFNAME").split(",")[0]


def knows_hosts() -> bool:
    return bool(read_text("LOCAL_RANK") and read_text("LOCAL_WORLD_SIZE"))


def from_environment() -> Place:
    """If the environment does not say which ranks share a host, joining the job finds out."""
    world_size = read_int("WORLD_SIZE", 1, lowest=1) if is_rank() else 1
    rank = read_int("RANK", 0, below=world_size) if is_rank() else 0
    if world_size == 1:
        return Place(f"alone {os.getpid()}")
    host, port = master_address()
    host = host.lower()
    # Ranks may spell the address of their own host in different ways.
    is_own = host in (*_NAMES_OF_LOOPBACK, socket.gethostname().lower())
    master = "localhost" if is_own else host
    job = " ".join(filter(None, (master, str(port), *map(read_text, _JOB_VARIABLES))))
    if knows_hosts():
        local_size = read_int("LOCAL_WORLD_SIZE", 1, lowest=1, below=world_size + 1)
        local_rank = read_int("LOCAL_RANK", 0, below=min(local_size, rank + 1))
        host_index = read_int("GROUP_RANK", rank // local_size)
        return Place(job, rank, world_size, local_rank, local_size, host_index)
    if host in _NAMES_OF_LOOPBACK or host.startswith("127."):
        return Place(job, rank, world_size, rank, world_size)
    return Place(job, rank, world_size, read_int("LOCAL_RANK", 0))
