"""Collectives and a DDP step between hosts, against gloo. Prints a JSON line for each layout.

Both engines run in the same processes, and take turns call by call. A time is the median of the
slowest rank's. `bytes` is what the hosts sent for one of our calls, over the least that would do.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import harness
import network

SIZE = 25 << 20
Calls = dict[str, Callable[[], object]]


def sent_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if f"{network.CABLE}:" in line)


def collectives_on(device: str, group: object, size: int) -> Calls:
    """`size` is the bytes of the larger of a call's two tensors."""
    import torch
    import torch.distributed as dist

    share = max(1, size // 4 // dist.get_world_size())
    part, whole = (torch.ones(n).to(device) for n in (share, share * dist.get_world_size()))
    return {
        "all_reduce": lambda: dist.all_reduce(whole, dist.ReduceOp.MAX, group),
        "broadcast": lambda: dist.broadcast(whole, 0, group),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part, group),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole, group=group),
    }


def ddp_on(device: str, group: object, _: int) -> Calls:
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).to(device)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(4, 64, 512).to(device)

    def step(module: torch.nn.Module) -> None:
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()

    def step_alone() -> None:
        with wrapped.no_sync():
            step(wrapped)

    return {"ddp": functools.partial(step, wrapped), "ddp without its all-reduce": step_alone}


def measure_as_rank(args: argparse.Namespace) -> None:
    harness.limit_threads()
    os.environ.update(GLOO_SOCKET_IFNAME=network.CABLE, PJRT_DEVICE="CPU")
    import torch
    import torch.distributed as dist

    import torch_xla

    dist.init_process_group("xla", init_method="xla://")
    gloo, make = dist.new_group(backend="gloo"), ddp_on if args.ddp else collectives_on
    engines = {"xla": make("xla", None, args.size), "gloo": make("cpu", gloo, args.size)}
    is_first = torch_xla.runtime.local_ordinal() == 0
    dist.all_reduce(firsts := torch.tensor(int(is_first)), group=gloo)
    hosts = firsts.item()
    least = dict.fromkeys(engines["xla"], (hosts - 1) * args.size)
    least["all_reduce"] = 2 * (hosts - 1) * args.size
    results = {}
    for name in engines["xla"]:
        samples: dict[str, list[list[float]]] = {engine: [] for engine in engines}
        for _ in range(args.repeats + 2):
            for engine, calls in engines.items():
                before = sent_bytes()
                dist.barrier(gloo)
                start = time.perf_counter()
                calls[name]()
                torch_xla.sync(wait=True)
                seconds = torch.tensor(time.perf_counter() - start)
                dist.all_reduce(seconds, dist.ReduceOp.MAX, gloo)
                dist.all_reduce(
                    sent := torch.tensor((sent_bytes() - before) * is_first), group=gloo
                )
                samples[engine].append([seconds.item(), sent.item()])
        (ours, sent), (theirs, _) = (
            map(statistics.median, zip(*each[2:], strict=True)) for each in samples.values()
        )
        results[name] = {"ms": round(1e3 * ours, 2), "gloo_ms": round(1e3 * theirs, 2)}
        results[name]["ratio"] = round(ours / theirs, 2)
        if not args.ddp:
            results[name]["bytes"] = round(sent / least[name], 2)
    threads = [each.read_text() for each in Path("/proc/self/task").glob("*/comm")]
    if dist.get_rank() == 0:
        print(json.dumps(results | {"threads": len(threads)}))


def measure(layout: list[int], link: network.Link | None, options: list[str]) -> harness.Result:
    """`layout` has the ranks of each host."""
    with network.hosts(len(layout), link) as hosts:
        places = [(host, i, n) for host, n in zip(hosts, layout, strict=True) for i in range(n)]
        ranks = []
        for rank, (host, local_rank, local_size) in enumerate(places):
            variables = {"RANK": rank, "WORLD_SIZE": len(places), "MASTER_ADDR": hosts[0].address}
            variables |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_size}
            command = [*host.prefix, *(f"{name}={value}" for name, value in variables.items())]
            command += ["LOCKSTEP_TIMEOUT=120", sys.executable, __file__, "--as-rank", *options]
            ranks.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        printed = [each.communicate()[0] for each in ranks]
    return json.loads(printed[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layouts", nargs="+", default=["1,1", "2,2"], help="the ranks of each host")
    add("--links", nargs="+", default=["fast", "slow"], choices=["fast", "slow"])
    add("--gigabits", type=float, default=1, help="a second, on the slow link")
    add("--size", type=int, default=SIZE, help="in bytes")
    add("--repeats", type=int, default=15)
    add("--ddp", action="store_true", help="a DDP step, in place of the collectives")
    add("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        measure_as_rank(args)
        return
    slow = network.Link(delay_seconds=1e-3, bits_per_second=1e9 * args.gigabits)
    for link in args.links:
        for layout in args.layouts:
            ranks = [int(count) for count in layout.split(",")]
            found = measure(ranks, slow if link == "slow" else None, sys.argv[1:])
            print(json.dumps({"link": link, "layout": layout, **found}), flush=True)


if __name__ == "__main__":
    main()
