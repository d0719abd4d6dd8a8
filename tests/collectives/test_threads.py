"""Replicas as threads, which run StableHLO's own collectives."""

import contextlib
import re
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import models
import scripts
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from collectives.test_collective_table import check_table
from ranks import in_process
from torch_xla._internal.pjrt import spawn_threads
from torch_xla._job import membership, threads
from torch_xla.debug import metrics
from torch_xla.distributed.parallel_loader import MpDeviceLoader, ParallelLoader

# Replicas in different processes meet on their devices. Threads can be made to as well.
MEETINGS = pytest.mark.parametrize("on_device", [False, True], ids=["in memory", "on the device"])


def run(fn, count, *args, on_device=False, **variables):
    """Returns what `fn(rank, *args)` returned on each replica."""
    return in_process(_launch, fn, args, on_device, devices=count, **variables)


def _launch(fn, args, on_device):
    results = {}

    def keep(rank):
        results[rank] = models.on_cpu(fn(rank, *args))

    if on_device:
        with membership.of_threads(dist.HashStore()):
            threads.run(lambda: keep(xr.global_ordinal()))
    else:
        torch_xla.launch(keep, start_method="thread")
    return [results[rank] for rank in sorted(results)]


def _table(memberships):
    from torch.testing._internal.distributed import multi_threaded_pg

    # PyTorch's own means of giving each thread its process groups.
    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)

    def check(rank):
        dist.init_process_group("xla", init_method="xla://")
        return check_table(rank, memberships)

    return _launch(check, (), False)


@pytest.mark.timeout(1500)
@pytest.mark.long
def test_the_collective_table():
    counts = in_process(_table, [[0, 1, 2], [0, 2]], devices=3, **scripts.QUICK_COMPILES)
    assert min(counts) > 800


def _collectives(rank):
    device = torch_xla.device()
    x = torch.arange(4.0, device=device) + 10 * rank
    spoilt = torch.tensor([-0.0, 1.0] if rank == 1 else [torch.nan, torch.inf]).to(device)
    lone_nan = torch.tensor([torch.nan if rank == 2 else rank, 1.0 * rank]).to(device)
    xm.collective_broadcast([spoilt], root_ordinal=1)
    return {
        "who": (str(device), xr.global_ordinal(), xr.local_ordinal(), xr.world_size()),
        "sum": xm.all_reduce("sum", x, groups=[[0, 2], [3, 1]]),
        "gathered": xm.all_gather(x[:1], groups=[[0, 2], [3, 1]]),
        "scattered": xm.reduce_scatter("sum", x, 0.5, 0, 4),
        "traded": xm.all_to_all(x, 0, 0, 4),
        "passed": xm.collective_permute(x[0], [[0, 1], [1, 3]]),
        "spread": spoilt.view(torch.int32),
        "extremes": [xm.all_reduce(op, lone_nan) for op in ("min", "max")],
        "met": xm.rendezvous("tag", b"x" * 200 * rank),
        "reduced": xm.mesh_reduce("other", rank, sum),
    }


@MEETINGS
def test_collectives(on_device, tmp_path):
    results = run(_collectives, 4, on_device=on_device, LOCKSTEP_DUMP_DIR=str(tmp_path))
    for rank, got in enumerate(results):
        assert got.pop("who") == (f"xla:{rank}", rank, rank, 4)
        assert got.pop("met") == [b"x" * 200 * each for each in range(4)]
        expected = {
            "sum": 2 * torch.arange(4.0) + [20, 40][rank % 2],
            "gathered": torch.tensor([[0.0, 20], [30.0, 10]][rank % 2]),
            "scattered": torch.tensor([2.0 * rank + 30]),
            "traded": 10 * torch.arange(4.0) + rank,
            "passed": torch.tensor([0.0, 0, 0, 10])[rank],
            "spread": torch.tensor([-0.0, 1.0]).view(torch.int32),
            "extremes": [torch.tensor([torch.nan, 0]), torch.tensor([torch.nan, 3])],
            "reduced": 6,
        }
        models.assert_close(got, expected, 0)
    text = "".join(map(Path.read_text, tmp_path.iterdir()))
    for op in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute"):
        assert f"stablehlo.{op}" in text
    assert "lockstep.collective" not in text


def _train(rank, one_logs):
    device = torch_xla.device()
    model = models.mlp(seed=rank).to(device)
    xm.broadcast_master_param(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in MpDeviceLoader(range(6), device):
        if step == 3:
            xm.rendezvous("warm")
            metrics.clear_counters()
        optimizer.zero_grad()
        loss = models.loss_of(model, step, rank)
        loss.backward()
        if one_logs and rank == 1:
            loss.item()
        xm.optimizer_step(optimizer)
    xm.wait_device_ops()
    return model.state_dict(), metrics.counter_value("SplitAtCollectives") or 0


@MEETINGS
@pytest.mark.parametrize("one_logs", [False, True])
def test_training_matches_one_large_batch(on_device, one_logs):
    model = models.mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(6):
        optimizer.zero_grad()
        sum(models.loss_of(model, step, rank) / 3 for rank in range(3)).backward()
        optimizer.step()
    for weights, splits in run(_train, 3, one_logs, on_device=on_device):
        models.assert_close(weights, model.state_dict())
        assert (splits > 0) == one_logs


def _own_state(rank):
    torch.manual_seed(rank % 2)
    seen = []
    xm.add_step_closure(lambda: seen.append(threading.current_thread().name))
    with torch_xla.experimental.eager_mode_context(rank == 0):
        xm.rendezvous("all have seeded")
        is_eager = torch_xla.experimental.is_eager_mode()
    with pytest.raises(RuntimeError, match="one default process group"):
        dist.init_process_group("xla", init_method="xla://")
    return torch.rand(4, device="xla").tolist(), seen, is_eager


def test_each_has_its_own_generator_closures_and_mode():
    draws, seen, is_eager = zip(*run(_own_state, 3), strict=True)
    assert draws[0] == draws[2] != draws[1]
    assert seen == (["xla:0"], ["xla:1"], ["xla:2"])
    assert is_eager == (True, False, False)


def _misbehave(rank, fault):
    size = 3 if fault == "size" and rank == 1 else 2
    if rank == 1 and fault == "raises":
        raise KeyError("the first cause")
    if rank == 1 and fault == "returns":
        return
    if fault == "tag":
        xm.rendezvous(f"tag {rank}")
    while rank == 1 and fault == "sleeps":
        time.sleep(0.05)
    x = torch.ones(size, device="xla")
    xm.all_reduce("sum", x[torch.tensor([0, 5 * rank]).to("xla")] if fault == "index" else x).cpu()


@MEETINGS
@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("size", RuntimeError, r"the ranks disagree, for rank \d is in all_reduce.*f32\[\d\]"),
        ("tag", RuntimeError, r"the ranks disagree, for rank \d is in rendezvous 'tag \d'"),
        ("raises", KeyError, "the first cause"),
        ("returns", RuntimeError, "rank 1 has exited without making this call"),
        pytest.param(
            "sleeps",
            RuntimeError,
            "timed out after 3 s, because rank 1 did not arrive",
            marks=pytest.mark.serial,
        ),
        ("index", IndexError, "5"),
    ],
)
def test_a_fault_is_a_python_error(on_device, fault, kind, message):
    timeout = "3" if fault == "sleeps" else "120"
    with pytest.raises(kind, match=message):
        run(_misbehave, 2, fault, on_device=on_device, LOCKSTEP_TIMEOUT=timeout)


def _twice():
    with contextlib.suppress(RuntimeError):
        spawn_threads(_misbehave, ("size",))
    sums = []
    spawn_threads(lambda _: sums.append(xm.all_reduce("sum", torch.ones((), device="xla")).item()))
    return sums, xr.world_size(), xm.all_reduce("sum", torch.ones((), device="xla")).item()


def test_the_process_is_usable_after_a_failed_job():
    assert in_process(_twice, devices=2) == ([2, 2], 1, 1)


def _unlaunched():
    assert torch_xla.real_devices() == ["CPU:0", "CPU:1", "CPU:2"]
    x = torch.arange(3.0, requires_grad=True)
    y = (x.to("xla:1") * 2).to("xla:2").square()
    y.sum().backward()
    assert (y.device.index, y.tolist(), x.grad.tolist()) == (2, [0, 4, 16], [0, 8, 16])
    with pytest.raises(RuntimeError, match=re.compile("xla:2.*xla:0|xla:0.*xla:2", re.S)):
        y + torch.ones(3, device="xla:0")
    with pytest.raises(IndexError, match="no device xla:3"):
        torch_xla.device(3)
    assert torch_xla.device(1) == torch.ones(1, device="xla").device == torch_xla.device()
    loader = ParallelLoader(torch.arange(5), ["xla:0", "xla:2"])
    dealt = [list(loader.per_device_loader(device)) for device in ("xla:2", "xla:0")]
    return [[(each.device.index, each.item()) for each in hand] for hand in dealt]


def test_an_error_on_another_device_fails_the_exit(tmp_path):
    source = "x = torch.ones(2, device='xla:1')[torch.tensor([7]).to('xla:1')]\n"
    source += "with torch.xla.device(1): torch_xla.sync()"
    status, output = scripts.run_fresh(scripts.write(tmp_path, source), CPU_NUM_DEVICES=2)
    assert status == 1
    assert "index 7 is out of bounds" in output


def test_a_process_that_has_not_launched_uses_all_its_devices():
    assert in_process(_unlaunched, devices=3) == [[(2, 1), (2, 3)], [(0, 0), (0, 2)]]
