"""Times examples/moco.py's model at the paper's size on two ranks, with Lockstep or with gloo.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/moco_full_size.py {xla,gloo}
"""

import resource
import runpy
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torch_xla

WARM_UP_STEPS, TIMED_STEPS = 3, 2


def main(backend: str) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "moco.py"))
    dist.init_process_group(backend)
    device = "xla" if backend == "xla" else "cpu"
    torch.manual_seed(0)
    moco = example["Moco"](example["make_encoder"]("resnet50"), 32_000).to(device)
    model = DistributedDataParallel(moco)
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=1e-4)
    torch.manual_seed(dist.get_rank())
    views = torch.randn(2, 32, 3, 224, 224).to(device)

    seconds = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(*views).backward()
        optimizer.step()
        torch_xla.sync(wait=True)
        seconds.append(time.perf_counter() - start)
    print(
        f"{backend} rank {dist.get_rank()}: {statistics.median(seconds[WARM_UP_STEPS:]):.1f} s a "
        f"step, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
