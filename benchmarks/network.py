"""Hosts as network namespaces on this machine. It needs the right to make them, and `ip`.

Each host has one cable, to a bridge in a namespace of its own. A slow link is a process between two
hosts that holds each packet back, since not every kernel has `netem`.
"""

import collections
import contextlib
import dataclasses
import fcntl
import json
import os
import secrets
import select
import struct
import subprocess
import sys
import time
from collections.abc import Iterator

CABLE = "cable"
# Large packets keep the relay's own work small.
_PACKET_BYTES = 65_000


@dataclasses.dataclass(frozen=True)
class Link:
    # Each way.
    delay_seconds: float
    bits_per_second: float


@dataclasses.dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """For a command that is to run there."""
        return ["ip", "netns", "exec", self.namespace, "env", "--unset=GLOO_SOCKET_IFNAME"]

    def ip(self, *words: str) -> str:
        return _ip("-n", self.namespace, *words)

    def sent_bytes(self) -> int:
        (cable,) = json.loads(self.ip("-json", "-statistics", "link", "show", CABLE))
        return cable["stats64"]["tx"]["bytes"]


def _ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def _namespace(cleanup: contextlib.ExitStack) -> str:
    _ip("netns", "add", name := f"lockstep-{secrets.token_hex(4)}")
    cleanup.callback(_ip, "netns", "delete", name)
    return name


def _lay_cables(made: list[Host], cleanup: contextlib.ExitStack) -> None:
    switch = Host(_namespace(cleanup), "")
    switch.ip("link", "add", "bridge0", "up", "type", "bridge")
    for number, host in enumerate(made):
        far_end = "peer", CABLE, "netns", host.namespace
        switch.ip("link", "add", f"port{number}", "type", "veth", *far_end)
        switch.ip("link", "set", f"port{number}", "master", "bridge0", "up")


def _open_tunnel(namespace: str) -> int:
    set_interface, tunnel_of_bare_packets = 0x400454CA, 0x1001
    name = f"tun{secrets.token_hex(4)}"
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    request = struct.pack("16sH22x", name.encode(), tunnel_of_bare_packets)
    fcntl.ioctl(descriptor, set_interface, request)
    _ip("link", "set", name, "netns", namespace)
    _ip("-n", namespace, "link", "set", name, "name", CABLE, "mtu", str(_PACKET_BYTES))
    return descriptor


def _start_relay(made: list[Host], link: Link, cleanup: contextlib.ExitStack) -> None:
    first, second = ends = [_open_tunnel(host.namespace) for host in made]
    words = map(str, (first, second, *dataclasses.astuple(link)))
    relay = subprocess.Popen([sys.executable, __file__, *words], pass_fds=ends)
    cleanup.callback(relay.wait)
    cleanup.callback(relay.kill)
    for end in ends:
        os.close(end)


@contextlib.contextmanager
def hosts(count: int, link: Link | None = None) -> Iterator[list[Host]]:
    """A slow link joins exactly two."""
    with contextlib.ExitStack() as cleanup:
        made = [Host(_namespace(cleanup), f"192.0.2.{number + 1}") for number in range(count)]
        _start_relay(made, link, cleanup) if link else _lay_cables(made, cleanup)
        for host in made:
            host.ip("address", "add", f"{host.address}/24", "dev", CABLE)
            for name in ("lo", CABLE):
                host.ip("link", "set", name, "up")
        yield made


def _relay(first: int, second: int, link: Link) -> None:
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))  # A cable waits for no busy core.
    other = {first: second, second: first}
    # By the end that they came from: packets with the time at which they are due, and the time at
    # which the line is free.
    queues = {end: collections.deque[tuple[float, bytes]]() for end in other}
    free_at = dict.fromkeys(other, 0.0)
    while True:
        due = min((queue[0][0] for queue in queues.values() if queue), default=None)
        wait = None if due is None else max(0.0, due - time.perf_counter())
        for end in select.select([*other], [], [], wait)[0]:
            packet = os.read(end, 1 << 16)
            start = max(free_at[end], time.perf_counter())
            free_at[end] = start + 8 * len(packet) / link.bits_per_second
            queues[end].append((free_at[end] + link.delay_seconds, packet))
        for end, queue in queues.items():
            while queue and queue[0][0] <= time.perf_counter():
                with contextlib.suppress(OSError):  # Its cable is down.
                    os.write(other[end], queue.popleft()[1])


if __name__ == "__main__":
    _relay(int(sys.argv[1]), int(sys.argv[2]), Link(*map(float, sys.argv[3:])))
