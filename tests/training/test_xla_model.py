"""`xm`, against arithmetic. None of it needs a process group."""

import collections
import dataclasses
import os
import signal

import pytest
import torch
from torch import nn

import ranks
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from models import assert_close, compiles, loss_of, mlp, randn, seeded
from torch_xla.core import functions

GROUPS = [[3, 0], [1, 2]]


def data(rank):
    return randn(4, 8, seed=rank)


def for_each_grouping(rank):
    yield None, [0, 1, 2, 3]
    yield GROUPS, next(group for group in GROUPS if rank in group)


def reductions(rank):
    x, bits = data(rank).to("xla"), torch.tensor([1 << rank, 7], device="xla")
    for groups, members in for_each_grouping(rank):
        stacked = torch.stack([data(member) for member in members])
        oracles = {"sum": torch.sum, "mul": torch.prod, "min": torch.amin, "max": torch.amax}
        for name, oracle in oracles.items():
            assert_close(xm.all_reduce(name, x, 0.5, groups), oracle(stacked, 0) * 0.5)
        assert xm.all_reduce(xm.REDUCE_AND, bits, groups=groups).tolist() == [0, 7]
        mixed = (x.clone(), bits.clone())
        assert xm.all_reduce("sum", mixed, 2, groups) is mixed
        flags = sum(1 << member for member in members)
        assert_close(mixed, (2 * stacked.sum(0), 2 * torch.tensor([flags, 7 * len(members)])))
    assert_close(x, data(rank), 0)


def gathers_and_scatters(rank):
    x = data(rank).to("xla")
    for groups, members in for_each_grouping(rank):
        parts, count, own = [data(member) for member in members], len(members), members.index(rank)
        for dim in (0, -1):
            assert_close(xm.all_gather(x, dim, groups), torch.cat(parts, dim))
            shard = sum(parts).chunk(count, dim)[own] * 3
            assert_close(xm.reduce_scatter("sum", x, 3, dim, count, groups), shard)
            dealt = torch.cat([part.chunk(count, dim)[own] for part in parts], 1)
            assert_close(xm.all_to_all(x, dim, 1, count, groups), dealt)
        outputs = [torch.zeros(4 * count, 8, device="xla") for _ in range(2)]
        xm.all_gather_bucketized([x, -x], groups=groups, output=outputs, bucket_cap_mb=0)
        assert_close(outputs, [torch.cat(parts), -torch.cat(parts)])
        xm.reduce_scatter_bucketized("sum", [x, -x], 3, -1, count, groups, outputs)
        assert_close(outputs, [shard, -shard])


def permutes_and_broadcasts(rank):
    moved = xm.collective_permute(data(rank).to("xla"), [[0, 1], [1, 0], [2, 3]])
    assert_close(moved, [data(1), data(0), torch.zeros(4, 8), data(2)][rank])
    model = seeded(nn.BatchNorm1d(3), rank).to("xla")
    model.running_mean.fill_(float("nan") if rank else 4)
    xm.broadcast_master_param(model)
    assert_close(model.weight, seeded(nn.BatchNorm1d(3)).weight)
    assert model.running_mean.tolist() == [4] * 3


@dataclasses.dataclass
class Score:
    value: torch.Tensor


def meetings(rank):
    before = compiles()
    for size in (0, 1, 262_144, 700_001):
        payloads = [bytes([each]) * (size // (each + 1)) for each in range(4)]
        assert xm.rendezvous(f"size {size}", payloads[rank]) == payloads
    assert compiles() == before
    if rank != 2:
        assert xm.rendezvous("some", bytes([rank]), [3, 0, 1]) == [b"\3", b"\0", b"\1"]
    scores = xm.mesh_reduce("scores", Score(torch.tensor(rank, device="xla")), list)
    assert [(each.value.item(), each.value.is_cpu) for each in scores] == [
        (i, True) for i in range(4)
    ]


def optimizer_steps(rank):
    model, joined = mlp().to("xla"), mlp()
    ours, eager = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, joined))
    for step in range(3):
        ours.zero_grad()
        eager.zero_grad()
        loss_of(model, step, rank).backward()
        (sum(loss_of(joined, step, each) for each in range(4)) / 4).backward()
        if rank == step:
            model[0].weight.grad.cpu()
        xm.optimizer_step(ours, barrier=True)
        eager.step()
    assert_close(model.state_dict(), joined.state_dict())


def differentiable_collectives(rank):
    oracles = {"sum": torch.sum, "mul": torch.prod, "max": torch.amax}
    for name in [*oracles, "gather"]:
        x = data(rank).to("xla").requires_grad_()
        stacked = torch.stack([data(each) for each in range(4)]).requires_grad_()
        if name == "gather":
            ours, eager = functions.all_gather(x, 1), torch.cat(list(stacked), 1)
        else:
            ours, eager = functions.all_reduce(name, x, 0.5), oracles[name](stacked, 0) * 0.5
        ours.square().sum().backward()
        eager.square().sum().backward()
        assert_close((ours, x.grad), (eager, stacked.grad[rank]))


def synchronised_batch_norm(rank):
    batches = [(randn(2 + each, 3, 5, seed=each) + each).requires_grad_() for each in range(4)]
    x = batches[rank].detach().to("xla").requires_grad_()
    ours, eager = seeded(functions.SyncBatchNorm(3)).to("xla"), seeded(nn.BatchNorm1d(3))
    ours(x).pow(3).sum().backward()
    eager(torch.cat(batches)).pow(3).sum().backward()
    assert_close((x.grad, ours.state_dict()), (batches[rank].grad, eager.state_dict()), 1e-4)
    assert_close(xm.all_reduce("sum", ours.weight.grad), eager.weight.grad, 1e-4)


def rank_queries(rank):
    places = xr.global_ordinal(), xr.local_ordinal(), xr.process_index(), xm.get_ordinal()
    assert {*places, int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])} == {rank}
    sizes = xr.world_size(), xr.global_device_count(), xr.local_process_count(), xm.xrt_world_size()
    assert {*sizes, int(os.environ["WORLD_SIZE"])} == {4}
    assert (xm.is_master_ordinal(), xr.host_index(), xr.device_type()) == (rank == 0, 0, "CPU")
    assert (str(torch_xla.device()), torch_xla.real_devices()) == ("xla:0", ["CPU:0"])


@pytest.mark.parametrize(
    "check",
    [
        reductions,
        gathers_and_scatters,
        permutes_and_broadcasts,
        meetings,
        optimizer_steps,
        differentiable_collectives,
        synchronised_batch_norm,
        rank_queries,
    ],
)
def test_on_four_ranks(check):
    ranks.run(check, 4, group=False)


def take_turns(rank, marker):
    def exclusively():
        marker.touch(exist_ok=False)
        torch.ones(rank + 1, device="xla").sum().item()
        marker.unlink()
        return rank

    return xmp.MpSerialExecutor().run(exclusively)


def test_the_serial_executor_excludes(tmp_path):
    assert ranks.run(take_turns, 3, tmp_path / "busy", group=False) == [0, 1, 2]


def test_one_rank_applies_the_scale():
    x = torch.tensor([2.0, 6.0], device="xla")
    assert xm.all_reduce("sum", x, scale=0.5).tolist() == [1, 3]
    assert xm.reduce_scatter("sum", x, 2, 0, 1).tolist() == [4, 12]


@pytest.mark.parametrize(
    ("mistake", "pattern"),
    [
        (lambda x: xm.all_reduce("mean", x), "all_reduce: reduce_type is 'mean'"),
        (lambda x: xm.all_reduce("sum", x.long(), 0.5), "torch.int64 .* scale=0.5"),
        (lambda x: xm.all_reduce("sum", x, groups=[[1, 2]]), r"rank 0 .* \[\[1, 2\]\]"),
        (lambda x: xm.all_reduce("sum", x, groups=[[0, 2]]), r"world size, 1, but got \[0, 2\]"),
        (lambda x: xm.all_gather(3), "all_gather: expected a tensor"),
        (lambda x: xm.all_gather(x, 2), r"shape \[3\] has no dim 2"),
        (lambda x: xm.reduce_scatter("sum", x, 1, 0, 3), "asked for 3 blocks"),
        (lambda x: xm.reduce_scatter("sum", [x], 1, 0, 1, output=[x, x]), "1 inputs but 2 outputs"),
        (lambda x: xm.collective_permute(x, [[0, 0], [0, 0]]), "repeats the source"),
        (lambda x: xm.collective_broadcast([x], 1), "the root, rank 1"),
        (lambda x: xm.rendezvous("tag", "text"), "must be bytes"),
        (lambda x: xm.rendezvous("tag", replicas=[1]), "rank 0 is not among"),
    ],
)
def test_mistakes_are_named(mistake, pattern):
    with pytest.raises((ValueError, TypeError, IndexError), match=pattern):
        mistake(torch.ones(3, device="xla"))
    assert xm.rendezvous("still usable", b"yes") == [b"yes"]


def test_save_writes_a_plain_file_and_keeps_types_and_ties(tmp_path):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    expected = model[0].weight.detach() * 2
    model.to("xla")[0].weight.data.mul_(2)
    (tmp_path / "link").symlink_to(tmp_path / "model.pt")
    xm.save(
        {"state": model.state_dict(), "pair": (1, torch.ones(1, device="xla"))}, tmp_path / "link"
    )
    saved = torch.load(tmp_path / "model.pt")
    assert (type(saved["state"]), type(saved["pair"])) == (collections.OrderedDict, tuple)
    assert saved["state"]["0.weight"].data_ptr() == saved["state"]["1.weight"].data_ptr()
    torch.testing.assert_close(saved["state"]["1.weight"], expected)


def crash_while_saving(rank, path):
    def write_half(data, file):
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    torch.save = write_half
    xm.save({"step": 2}, path)


def test_a_crash_while_saving_leaves_the_old_checkpoint(tmp_path):
    xm.save({"step": 1}, path := tmp_path / "checkpoint.pt")
    with pytest.raises(RuntimeError, match="SIGKILL"):
        ranks.run(crash_while_saving, 1, path, group=False)
    assert torch.load(path) == {"step": 1}
    assert list(tmp_path.iterdir()) == [path]


def save_alone(rank, path):
    total = xm.all_reduce("sum", torch.tensor(rank + 1, device="xla"))
    if rank == 0:
        xm.save(total, path)


def test_one_rank_may_save_while_the_others_exit(tmp_path):
    ranks.run(save_alone, 3, tmp_path / "total.pt", group=False)
    assert torch.load(tmp_path / "total.pt") == 6
