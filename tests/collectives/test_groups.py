"""Groups of the same ranks are independent, and a second thread can use one."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import ranks
from models import assert_close, mlp

pytestmark = pytest.mark.timeout(100)


def long_messages_wait_for_their_receiver(rank):
    """The second finds no room in what the sender keeps for them, and the third does."""
    sizes = dict(enumerate([70 << 20, 70 << 20, 1 << 20]))
    if rank == 0:
        for tag, size in sizes.items():
            dist.send(torch.full((size,), tag + 1, dtype=torch.uint8), 1, tag=tag)
        return
    for tag, size in reversed(sizes.items()):
        dist.recv(x := torch.empty(size, dtype=torch.uint8), 0, tag=tag)
        assert x.min() == x.max() == tag + 1


def messages_stay_in_their_group(rank):
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group()]
    for device in ("xla", "cpu"):
        if rank == 0:
            for number, group in enumerate(groups):
                dist.send(torch.full((4,), number, device=device), 1, group)
            continue
        for number in (2, 0, 1):
            dist.recv(x := torch.full((4,), -1, device=device), 0, groups[number])
            assert x.tolist() == [number] * 4


def host_calls_go_in_any_order(rank):
    calls = [(torch.tensor([size * (rank + 1)]), dist.new_group()) for size in (1, 100)]
    order = calls if rank else calls[::-1]
    for work in [dist.all_reduce(x, group=group, async_op=True) for x, group in order]:
        work.wait()
    assert [x.item() for x, _ in calls] == [3, 300]


def one_group_keeps_its_order_across_devices(rank):
    group = dist.new_group()
    # The ranks differ in which calls are on the device.
    tensors = [
        torch.full((n,), n, device=("cpu", "xla")[n % (2 + rank) == 0]) for n in range(1, 13)
    ]
    for work in [dist.all_reduce(x, group=group, async_op=True) for x in tensors]:
        work.wait()
    assert [x.tolist() for x in tensors] == [[2 * n] * n for n in range(1, 13)]


def a_second_thread_has_a_group(rank):
    def count(group, device, unit, pause):
        time.sleep(pause)
        for step in range(20):
            dist.all_reduce(x := torch.full((3,), unit * step, device=device), group=group)
            assert x.tolist() == [2 * unit * step] * 3
            dist.barrier(group)

    for device in ("xla", "cpu"):
        with ThreadPoolExecutor() as pool:
            aside = pool.submit(count, dist.new_group(), device, 100, 0.2 * rank)
            count(None, "xla", 1, 0.2 * (1 - rank))
            aside.result()


def groups_are_made_again_and_again(rank):
    for number in range(150):
        dist.all_reduce(x := torch.tensor([number]), group=(group := dist.new_group()))
        assert x.item() == 2 * number
        dist.destroy_process_group(group)


def a_group_is_split(rank):
    first, again = (dist.split_group(split_ranks=[[0, 1]]) for _ in range(2))
    alone = dist.split_group(first, [[0], [1]])
    assert (dist.split_group(split_ranks=[[1]]) == dist.GroupMember.NON_GROUP_MEMBER) == (rank == 0)
    calls = [
        (torch.tensor([size]), group) for size, group in ((1, first), (10, again), (100, alone))
    ]
    for work in [dist.all_reduce(x, group=g, async_op=True) for x, g in calls[:: 1 - 2 * rank]]:
        work.wait()
    dist.all_reduce(x := torch.ones(1, device="xla"), group=again)
    assert [x.item() for x, _ in calls] + [x.item()] == [2, 20, 100, 2]


def a_future_does_not_wait(rank):
    side = dist.new_group()
    if rank == 1:
        dist.recv(torch.empty(1), 0, side)
    future = dist.all_reduce(torch.tensor([rank + 1]), async_op=True).get_future()
    doubled = future.then(lambda done: 2 * done.value()[0])
    if rank == 0:
        assert not future.done()
        dist.send(torch.empty(1), 1, side)
    assert doubled.wait().item() == 6


@pytest.mark.parametrize(
    "program",
    [
        messages_stay_in_their_group,
        long_messages_wait_for_their_receiver,
        host_calls_go_in_any_order,
        one_group_keeps_its_order_across_devices,
        a_second_thread_has_a_group,
        groups_are_made_again_and_again,
        a_group_is_split,
        a_future_does_not_wait,
    ],
)
def test_groups(program):
    ranks.run(program, 2)


def reduce_in_opposite_orders(rank, with_default):
    groups = [None if with_default else dist.new_group(), dist.new_group()]

    def reduce_in_each():
        for group in groups if rank else groups[::-1]:
            dist.all_reduce(x := torch.ones(4, device="xla"), group=group)
        x.cpu()

    with pytest.raises(RuntimeError, match=r"the ranks disagree, for rank \d is in all_reduce"):
        reduce_in_each()


@pytest.mark.parametrize("with_default", [False, True])
def test_device_calls_in_opposite_orders_are_an_error(with_default):
    ranks.run(reduce_in_opposite_orders, 2, with_default)


def save_in_the_background(rank, folder):
    state, group = mlp().to("xla").state_dict(), dist.new_group()
    if rank == 0:
        saving = dcp.async_save(state, checkpoint_id=folder, process_group=group)
        time.sleep(0.5)
    dist.all_reduce(x := torch.ones(1, device="xla"))
    assert x.item() == 2
    if rank == 1:
        saving = dcp.async_save(state, checkpoint_id=folder, process_group=group)
    saving.result()


def test_a_checkpoint_is_saved_while_training_goes_on(tmp_path):
    ranks.run(save_in_the_background, 2, tmp_path)
    dcp.load(loaded := mlp(seed=1).state_dict(), checkpoint_id=tmp_path, no_dist=True)
    assert_close(loaded, mlp().state_dict(), 0)
