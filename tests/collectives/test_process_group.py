"""The parts of torch.distributed that the table of collectives leaves out."""

import random
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import ranks
import scripts
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from models import assert_close, executions, randn

DEVICES = ("xla", "cpu")


def objects(rank):
    gathered, sent, part = [None] * 3, [{"from": rank}, "x" * rank], [None]
    dist.all_gather_object(gathered, [rank] * rank)
    assert gathered == [[], [1], [2, 2]]
    dist.broadcast_object_list(sent, 2)
    assert sent == [{"from": 2}, "xx"]
    dist.scatter_object_list(part, ["a", "bb", "ccc"], 1)
    assert part == ["abc"[rank] * (rank + 1)]
    dist.gather_object(str(rank), gathered if rank == 0 else None)
    assert rank > 0 or gathered == ["0", "1", "2"]


def uneven_shapes(rank):
    for device in DEVICES:
        parts = [torch.zeros(size, 2, device=device) for size in range(3)]
        dist.all_gather(parts, torch.full((rank, 2), rank + 1.0, device=device))
        assert_close(parts, [torch.full((size, 2), size + 1.0) for size in range(3)])
        inputs = [torch.full((size + 1,), rank + size * 10.0, device=device) for size in range(3)]
        dist.reduce_scatter(output := torch.zeros(rank + 1, device=device), inputs)
        assert output.tolist() == [3 + 30 * rank] * (rank + 1)
        assert inputs[rank].tolist() == [11 * rank] * (rank + 1)


def premultiplied_sum(rank):
    for device in DEVICES:
        dist.all_reduce(x := torch.ones(2, device=device), dist._make_nccl_premul_sum(rank + 1.0))
        assert x.tolist() == [6, 6]


def scaled_pieces_are_reduced_as_if_scaled_first(rank):
    def reduced(device, factors, op, size):
        parts = [randn(size, seed=rank + i).mul(8).round().to(device) for i in range(2)]
        parts[1] = parts[1].bfloat16().float()
        bucket = torch.empty(2, size, device=device)
        for part, factor, row in zip(parts, factors, bucket, strict=True):
            torch.mul(part, factor, out=row)
        before = bucket * 1
        if device == "xla" and rank == 2:
            torch_xla.sync()
        dist.all_reduce(bucket, op)
        return [each.cpu() for each in (bucket, before, *parts)]

    for factors in (0.25, 0.25), (-2.0 - rank, -2.0 - rank), (0.5, 4.0):
        for op, size in (dist.ReduceOp.SUM, 5), (dist.ReduceOp.MAX, 5), (dist.ReduceOp.SUM, 70_001):
            results = (reduced(device, factors, op, size) for device in DEVICES)
            assert all(map(torch.equal, *results)), (factors, op, size)


def coalesced_gather_is_indexed_by_rank(rank):
    outputs = [[torch.zeros(1, device="xla"), torch.zeros(2, device="xla")] for _ in range(3)]
    inputs = [torch.full((size,), 10.0 * rank + size, device="xla") for size in (1, 2)]
    dist.group.WORLD.allgather_coalesced(outputs, inputs).wait()
    assert [each.tolist() for each in outputs[2]] == [[21], [22, 22]]


def outputs_that_overlap_inputs(rank):
    for device in DEVICES:
        whole = torch.full((3, 70_000), float(rank), device=device)
        dist.all_gather_single(whole, whole[rank : rank + 1])
        assert whole.mean(1).tolist() == [0, 1, 2]
        dist.all_to_all_single(whole, whole)
        assert whole.mean(1).tolist() == [rank] * 3


def one_value_in_two_tensors(rank):
    first = torch.full((4,), float(rank), device="xla")
    kept, second = first.clone(), first.clone()
    dist.group.WORLD.allreduce_coalesced([first, second]).wait()
    assert torch.stack([first, second, kept])[:, 0].tolist() == [3, 3, rank]


def denormals_are_summed_whichever_thread_serves(rank):
    """A long call goes to another thread only on the ranks that have something else to do."""
    for size in (2, 100_000):
        tiny = torch.full((size,), 2.0**-140)
        x, other = tiny.to("xla"), torch.ones(8).to("xla")
        dist.all_reduce(x)
        if rank == 1:
            other += 1
        torch_xla.sync()
        assert torch.equal(x.cpu(), 3 * tiny)


def broadcast_and_reduce_leave_others_alone(rank):
    x = torch.full((2,), 5.0 if rank == 1 else float("nan"), device="xla")
    dist.broadcast(x, 1)
    dist.reduce(x, 2)
    assert x.tolist() == [15 if rank == 2 else 5] * 2


def asynchronous_calls(rank):
    for device in DEVICES:
        tensors = [torch.full((2,), float(rank + step), device=device) for step in range(3)]
        works = [dist.all_reduce(each, async_op=True) for each in tensors]
        assert works[2].get_future().then(lambda done: done.value()[0] * 2).wait().tolist() == [
            18,
            18,
        ]
        assert all(work.wait() and work.is_completed() for work in works)
        assert [each[0].item() for each in tensors] == [3, 6, 9]


def receives_match_in_posting_order(rank):
    for device in DEVICES:
        if rank == 0:
            for number, tag in [(1.0, 0), (2.0, 7), (3.0, 0)]:
                dist.send(torch.tensor(number, device=device), 1, tag=tag)
        elif rank == 1:
            boxes = [torch.zeros((), device=device) for _ in range(3)]
            works = [dist.irecv(box, 0, tag=tag) for box, tag in zip(boxes, (7, 0, 0), strict=True)]
            assert scripts.wait_until(works[0].is_completed)
            for work in reversed(works):
                work.wait()
            assert [box.item() for box in boxes] == [2, 1, 3]


def receive_from_anyone(rank):
    for tag, device in enumerate(DEVICES):
        box = torch.tensor([rank], device=device)
        if rank < 2:
            dist.send(box, 2, tag=tag)
        else:
            assert {(dist.recv(box, tag=tag), box.item()) for _ in range(2)} == {(0, 0), (1, 1)}


def barriers_wait(rank):
    for barrier in (dist.barrier, dist.monitored_barrier, lambda: xm.rendezvous("here")):
        time.sleep(0.2 * (rank == 1))
        arrived = time.monotonic()
        barrier()
        left = time.monotonic()
        assert left >= xm.mesh_reduce("latest", arrived, max)


def other_backends_do_not_hold_back_a_collective(rank):
    def record_and_let_rank_0_wait():
        dist.all_reduce(x := torch.ones(1, device="xla"))
        assert rank > 0 or x.item() == 3

    record_and_let_rank_0_wait()
    gloo = dist.new_group(backend="gloo")
    record_and_let_rank_0_wait()
    dist.barrier(gloo)
    with pytest.raises(RuntimeError, match="backend='xla'"):
        dist.all_reduce(torch.ones(1, device="xla"), group=gloo)


def a_group_with_a_backend_for_each_device(rank):
    mixed = dist.new_group(backend="cpu:gloo,xla:xla")
    for device in DEVICES:
        dist.all_reduce(x := torch.ones(1, device=device), group=mixed)
        assert x.item() == 3


def local_mistakes_leave_the_group_usable(rank):
    x = torch.ones(4, device="xla")
    mistakes = {
        r"all_reduce\(band\) of f32\[4\]": lambda: dist.all_reduce(x, dist.ReduceOp.BAND),
        r"f32\[4\] for each of 3 ranks": lambda: dist.all_gather_single(x.repeat(2), x),
        "multiple of the group size, 3": lambda: dist.all_to_all_single(x.clone(), x),
        r"split sizes \[1, 1, 1\]": lambda: dist.all_to_all_single(x, x, [1, 1, 2], [1, 1, 1]),
        "xla:0 or all on the CPU": lambda: dist.all_gather([x.cpu()] * 3, x),
        "no rank 5": lambda: dist.group.WORLD.broadcast(x, 5),
    }
    for pattern, mistake in mistakes.items():
        with pytest.raises((RuntimeError, ValueError, TypeError), match=pattern):
            mistake()
    dist.all_reduce(x)
    assert x.tolist() == [3] * 4


def can_be_made_again(rank):
    for _ in range(2):
        dist.destroy_process_group()
        dist.init_process_group("xla", init_method="xla://", timeout=timedelta(minutes=2))
        dist.all_reduce(x := torch.ones(1), group=dist.new_group(backend="gloo"))
        assert x.item() == 3


@pytest.mark.parametrize(
    "check",
    [
        objects,
        uneven_shapes,
        premultiplied_sum,
        scaled_pieces_are_reduced_as_if_scaled_first,
        coalesced_gather_is_indexed_by_rank,
        outputs_that_overlap_inputs,
        one_value_in_two_tensors,
        denormals_are_summed_whichever_thread_serves,
        broadcast_and_reduce_leave_others_alone,
        asynchronous_calls,
        receives_match_in_posting_order,
        receive_from_anyone,
        barriers_wait,
        other_backends_do_not_hold_back_a_collective,
        a_group_with_a_backend_for_each_device,
        local_mistakes_leave_the_group_usable,
        can_be_made_again,
    ],
)
def test_on_three_ranks(check):
    ranks.run(check, 3)


def play(seed, rank, device, groups):
    """All ranks draw the same calls, but each cuts and reads where it likes."""
    shared, private = random.Random(seed), random.Random(100 * seed + rank)
    tensors = [randn(6, seed=10 * rank + index).mul(3).round().to(device) for index in range(4)]
    seen = []
    for _ in range(25):
        members = shared.choice(list(groups))
        group, root, kind = groups[members], shared.choice(members), shared.randrange(6)
        x, y = shared.sample(tensors, 2)
        if rank not in members:
            x.neg_()
        elif kind == 0:
            dist.all_reduce(x, dist.ReduceOp.MAX, group)
        elif kind == 1:
            dist.all_reduce(x[1:4], group=group)
        elif kind == 2:
            dist.broadcast(x, root, group)
        elif kind == 3:
            dist.all_gather_single(x, y[: 6 // len(members)], group)
        elif kind == 4:
            dist.all_to_all_single(x, y, group=group)
        elif rank == members[0]:
            dist.send(y, members[1], group)
        elif rank == members[1]:
            dist.recv(x, members[0], group)
        x.add_(rank)
        habit, other = private.random(), private.choice(tensors)
        if habit < 0.15:
            torch_xla.sync()
        elif habit < 0.35:
            seen.append(other.tolist())
    return seen, [each.tolist() for each in tensors]


def random_sequences(rank):
    memberships = [(0, 1, 2), (0, 1), (1, 2), (0, 2)]
    ours = {members: dist.new_group(members) for members in memberships}
    gloo = {members: dist.new_group(members, backend="gloo") for members in memberships}
    for seed in range(8):
        assert play(seed, rank, "xla", ours) == play(seed, rank, "cpu", gloo), f"seed {seed}"


def test_ranks_may_cut_and_read_in_different_places():
    ranks.run(random_sequences, 3)


def traced(x, group, pairs):
    total = funcol.all_reduce(x * 2, "avg", group) - funcol.all_reduce(x, "max", group)
    gathered = funcol.all_gather_single(x, 0, group)
    shard = funcol.reduce_scatter_single(x, "product", 0, group)
    dealt = funcol.all_to_all_single(x, None, None, group)
    shared = funcol.broadcast(x, 1, group)
    dist.all_reduce(in_place := x + 1, group=group)
    xm.all_reduce("min", [listed := x + 2], groups=pairs)
    unused = xm.all_reduce("sum", x)
    ours = xm.all_reduce("sum", x, 0.5, pairs), xm.all_gather(x[None], 1, pairs)
    mine = unused if xr.global_ordinal() == 0 else torch.ones(1, device="xla")
    return total, gathered * 1, shard * 1, dealt * 1, shared * 1, in_place, listed, *ours, mine


def compiled_collectives(rank):
    compiled = torch.compile(traced, backend="openxla", fullgraph=True)
    for pairs in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]):
        group, _ = dist.new_subgroups_by_enumeration(pairs)
        (members,) = (pair for pair in pairs if rank in pair)
        a, b = (randn(4, seed=member) for member in members)
        half = slice(2 * group.rank(), 2 * group.rank() + 2)
        expected = (
            a + b - torch.maximum(a, b),
            torch.cat([a, b]),
            (a * b)[half],
            torch.cat([a[half], b[half]]),
            b,
            a + b + 2,
            torch.minimum(a, b) + 2,
            (a + b) / 2,
            torch.cat([a, b])[None],
            sum(randn(4, seed=each) for each in range(4)) if rank == 0 else torch.ones(1),
        )
        for function in (traced, compiled):
            x = randn(4, seed=rank).to("xla")
            torch_xla.sync(wait=True)
            before = executions()
            results = function(x, group, pairs)
            torch_xla.sync(wait=True)
            assert executions() == before + 1
            assert_close(results, expected)


def test_collectives_trace_into_one_program():
    ranks.run(compiled_collectives, 4)


def _short_calls_together_and_apart(rank, folder):
    """Ranks that come together run such a call within sync(), and one that is early must not."""
    x, totals = torch.zeros(1, device="xla"), []
    for step in range(400):
        sign = folder / str(step)
        is_apart, is_early = step % 40 == 39, step // 40 % 2 == rank
        while is_apart and not is_early and not sign.exists():
            time.sleep(0.001)
        dist.all_reduce(x.fill_(step + rank))
        torch_xla.sync()
        if is_apart and is_early:
            sign.touch()
        totals.append(x.item())
    return totals


def test_sync_never_waits_for_a_rank_that_has_not_come(tmp_path):
    expected = [2 * step + 1 for step in range(400)]
    assert ranks.run(_short_calls_together_and_apart, 2, tmp_path) == [expected] * 2
