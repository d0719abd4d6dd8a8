"""DistributedDataParallel, in each of its modes, trains as it does on gloo."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import ranks
import torch_xla
from models import assert_close, compiles, loss_of, mlp, on_cpu, seeded


class Net(nn.Module):
    def __init__(self, uses_extra):
        super().__init__()
        self.norm, self.body, self.extra = nn.BatchNorm1d(6), mlp(), nn.Linear(6, 3)
        self.uses_extra = uses_extra

    def forward(self, x):
        y = self.body(self.norm(x))
        return y + self.extra(x) if self.uses_extra else y


OPTIONS = {
    "plain": {},
    "small buckets": {"bucket_cap_mb": 1e-4},
    "bucket views": {"gradient_as_bucket_view": True},
    "bucket views, zeroed": {"gradient_as_bucket_view": True},
    "no_sync": {},
    "unused parameters": {"find_unused_parameters": True},
    "static graph": {"static_graph": True},
    "join": {},
    "fp16 hook": {},
    "PowerSGD hook": {},
    "device_ids": {},
    "never syncs": {},
    "full graph": {},
    "openxla": {},
}


def train(rank, mode, device, group):
    net = seeded(Net(mode != "unused parameters" or rank == 0), rank).to(device)
    ids = [0] if (mode, device) == ("device_ids", "xla") else None
    model = DistributedDataParallel(net, ids, process_group=group, **OPTIONS[mode])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    if mode == "fp16 hook":
        model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    if mode == "PowerSGD hook":
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    forward = (
        torch.compile(model, backend="openxla") if (mode, device) == ("openxla", "xla") else model
    )

    def step(index):
        optimizer.zero_grad(set_to_none=mode != "bucket views, zeroed")
        if mode == "no_sync":
            with model.no_sync():
                loss_of(forward, index + 100, rank).backward()
        loss_of(forward, index, rank).backward()
        optimizer.step()

    if mode != "never syncs":
        step = torch_xla.compile(step, full_graph=mode == "full graph")
    with Join([model]) if mode == "join" else contextlib.nullcontext():
        for index in range(6 + rank * (mode == "join")):
            before = compiles()
            step(index)
    assert mode == "join" or compiles() == before
    return on_cpu(dict(net.named_parameters())), on_cpu(dict(net.named_buffers()))


def on_both_backends(rank, mode):
    gloo = dist.new_group(backend="gloo")
    return train(rank, mode, "xla", dist.group.WORLD), train(rank, mode, "cpu", gloo)


@pytest.mark.parametrize("mode", OPTIONS)
def test_against_gloo(mode):
    results = ranks.run(on_both_backends, 2, mode)
    for ours, gloo in results:
        assert_close(ours, gloo, 1e-3 if mode == "fp16 hook" else 1e-4)
    assert_close(results[0][0][0], results[1][0][0], 0)
