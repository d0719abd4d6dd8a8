"""One core's measured limits and each workload's FLOPs per step, as one JSON line."""

from __future__ import annotations

import functools
import json
import timeit
from collections.abc import Callable

import harness

harness.limit_threads()

import numpy as np  # noqa: E402
import torch  # noqa: E402
import workloads  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402


def best_seconds(operation: Callable[[], object], repeat: int) -> float:
    return min(timeit.repeat(operation, number=1, repeat=repeat))


def sgemm_gflops(n: int = 2048) -> dict[str, float]:
    a, b = torch.randn(n, n), torch.randn(n, n)
    a_dnn, b_dnn = a.to_mkldnn(), b.to_mkldnn()
    a_narrow, b_narrow = a.bfloat16(), b.bfloat16()
    libraries = {
        "torch": lambda: a @ b,
        "numpy": lambda: a.numpy() @ b.numpy(),
        "onednn": lambda: torch.nn.functional.linear(a_dnn, b_dnn),
    }
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        libraries["torch in bfloat16"] = lambda: a_narrow @ b_narrow
    return {k: round(2e-9 * n**3 / best_seconds(f, 5), 1) for k, f in libraries.items()}


def memcpy_us(megabytes: int) -> float:
    source, target = (np.ones(megabytes << 20, np.uint8) for _ in range(2))
    return round(1e6 * best_seconds(functools.partial(np.copyto, target, source), 30), 1)


def describe(workload: workloads.Workload) -> harness.Result:
    """Counts matmuls and convolutions only; attention in full, padding included.

    PyTorch's counter takes a grouped convolution's weight gradient for a dense one.
    """
    model = workload.model()
    # The counter has no formula for the fused CPU attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*workload.batches()[0]).backward()
    sizes = [p.nbytes for p in model.parameters() if p.requires_grad]
    gflop = round(1e-9 * counter.get_total_flops(), 3)
    return {"gflop": gflop, "gradients": len(sizes), "gradient_mb": round(sum(sizes) / 2**20, 1)}


def measure(rank: int) -> harness.Result:
    return {
        "sgemm_gflops": sgemm_gflops(),
        "memcpy_us": {f"{size}MB": memcpy_us(size) for size in (1, 25, 100)},
        "workloads": {
            name: describe(workloads.find(name)) for name in harness.WORKLOADS + harness.STEADY_JOBS
        },
    }


if __name__ == "__main__":
    print(json.dumps(harness.run_ranks(measure, 1, xla=False)[0]))
