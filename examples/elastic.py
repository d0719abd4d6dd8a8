"""A data-parallel job that survives losing and gaining hosts. Run this on each of them:

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # Or torchrun never tells a new host where to meet.
torchrun --nnodes 1:3 --nproc-per-node 2 --max-restarts 3 --rdzv-backend c10d --rdzv-id job \\
    --rdzv-endpoint HOST:29400 examples/elastic.py --checkpoints SHARED_FOLDER

Each step has the same global batch however many ranks share it, so the result is that of an
unbroken run.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

BATCH_SIZE = 96  # Of all ranks together.
FEATURES = 32


def batch_of(step: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(BATCH_SIZE, FEATURES, generator=torch.Generator().manual_seed(step))
    return x, (x[:, :4] * x[:, 4:8]).sin()


def make_job() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(FEATURES, 256), nn.GELU(), nn.Linear(256, 4))
    return net, torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)


def train(local_rank: int, args: argparse.Namespace) -> None:
    dist.init_process_group("xla", init_method="xla://")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    net, optimizer = make_job()
    model = DistributedDataParallel(net.to("xla"))

    def state() -> dict[str, object]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    manager = CheckpointManager(args.checkpoints, args.save_every, max_to_keep=2)
    done = max(manager.all_steps(), default=0)
    if done:
        manager.restore(done, loaded := state())
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    xm.master_print(f"{ranks} rank(s) go on from step {done}", flush=True)

    for step in range(done + 1, args.steps + 1):
        x, y = (each.tensor_split(ranks)[rank].to("xla") for each in batch_of(step))
        optimizer.zero_grad()
        # DDP averages over the ranks, whose shares may differ in size.
        ((model(x) - y).square().sum() * ranks / BATCH_SIZE).backward()
        optimizer.step()
        torch_xla.sync()
        if manager.should_save(step) or step == args.steps:
            manager.save_async(step, state(), force=True)
        if manager.reached_preemption(step):
            manager.join()
            # A status other than 0 makes the hosts that remain start again.
            sys.exit(f"rank {rank} has saved step {step}, and stops for SIGTERM")
    manager.join()
    xm.master_print(f"finished {args.steps} steps", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--checkpoints", type=Path, required=True, help="a folder that all hosts see"
    )
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=100)
    torch_xla.launch(train, (parser.parse_args(),))


if __name__ == "__main__":
    main()
