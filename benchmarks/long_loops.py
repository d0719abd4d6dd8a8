"""Time and peak memory of loops that never call `sync`, at a usual length and at ten times it."""

from __future__ import annotations

import time
from collections.abc import Callable

import harness

harness.limit_threads()

import torch  # noqa: E402

from torch_xla.debug import metrics  # noqa: E402


def chain(passes: int) -> None:
    x = torch.zeros(256, device="xla")
    for _ in range(passes):
        x = x + 1
    if x[0].item() != passes:
        raise RuntimeError(f"{passes} ones add up to {x[0].item()}")


def accumulate(passes: int) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).to("xla")
    for _ in range(passes):
        model(torch.randn(64, 256).to("xla")).square().mean().backward()
    torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()


def draw(passes: int) -> None:
    for _ in range(passes):
        torch.rand(256, device="xla").sum().item()


LOOPS: dict[str, tuple[Callable[[int], None], int]] = {
    "Chained ops": (chain, 20_000),
    "Gradient accumulation": (accumulate, 64),
    "A draw and `item()`": (draw, 2_000),
}


def main() -> None:
    print(
        "| Loop | Passes | Programs compiled | Then, s | Peak memory, MB |\n|---|---|---|---|---|"
    )
    for name, (loop, usual) in LOOPS.items():
        for passes in (usual, 10 * usual):
            metrics.clear_counters()
            loop(passes)
            programs, start = metrics.counter_value("UncachedCompile") or 0, time.perf_counter()
            loop(passes)
            cells = f"{time.perf_counter() - start:.2f} | {harness.peak_rss_mb():,}"
            print(f"| {name} | {passes:,} | {programs} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
