"""A step that begins to run while it is recorded must give what it would have given anyway."""

import random
import time

import pytest
import torch
from torch import nn

import ranks
import torch_xla
import torch_xla.core.xla_model as xm
from models import assert_close, executions, on_cpu, randn, seeded
from torch_xla.debug import metrics


def let_it_run():
    time.sleep(0.01)


def on_threads(count, function, *args):
    """Also returns how many head starts were kept, and how many dropped."""
    torch.set_num_threads(count)
    results = on_cpu(function(*args))
    counts = [metrics.counter_value(f"HeadStart{end}") or 0 for end in ("Kept", "Dropped")]
    return results, *counts


def train(device, optimizer_name, dropout):
    layers = nn.Embedding(50, 256), nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Dropout(dropout)
    model = seeded(nn.Sequential(*layers, nn.Tanh(), nn.Linear(256, 8))).to(device)
    options = {"momentum": 0.9} if optimizer_name == "SGD" else {"eps": 1e-2}
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=1e-2, **options)
    torch.manual_seed(0)
    batches = [torch.randint(50, (600,)).to(device) for _ in range(3)]
    losses = []
    for step in range(9):
        optimizer.zero_grad()
        ids = batches[step % 3]
        assert (ids >= 0).all()  # A short program, as libraries run to look at a mask.
        loss = nn.functional.mse_loss(model(ids), randn(600, 8, seed=step).to(device))
        let_it_run()
        loss.backward()
        optimizer.step()
        let_it_run()
        if device == "xla":
            torch_xla.sync(wait=True)
        losses.append(loss.item())
    return losses, model.state_dict()


@pytest.mark.parametrize("optimizer_name", ["SGD", "AdamW"])
def test_training_gives_eagers_results(optimizer_name):
    results, kept, dropped = ranks.in_process(on_threads, 2, train, "xla", optimizer_name, 0)
    assert_close(results, train("cpu", optimizer_name, 0), 1e-4)
    assert kept >= 5
    assert dropped == 0


def test_one_thread_takes_none_and_gets_the_same_bits():
    (results, kept, dropped), (alone, *counts) = (
        ranks.in_process(on_threads, threads, train, "xla", "AdamW", 0.3) for threads in (3, 1)
    )
    assert_close(results, alone, 0)
    assert kept >= 5
    assert [dropped, *counts] == [0, 0, 0]


def change_course(device, seed, double=lambda x: x * 2):
    """Runs of equal steps, each ended by a step that differs once it has begun. All is exact."""
    chance = random.Random(seed)
    state, left, right = (randn(400, 400, seed=i).sign().to(device) for i in range(3))
    changes = ["scalar", "operand", "contents", "ops", "shape", "abandon", "read", "wait", "keep"]
    chance.shuffle(changes)
    seen = []
    for change in (each for last in changes for each in [None, None, None, last]):
        if change == "contents":
            left.copy_(randn(400, 400, seed=len(seen)).sign())
        a, b = left.abs() * left, right.abs() * right
        if change == "operand":
            a, b = b, a
        before = state.clone() if change == "keep" else None
        product = double(state @ a * (3 if change == "scalar" else 2) + b)
        let_it_run()
        if change == "read":
            seen.append((left.sum() + 1).cpu())
        if change == "wait" and device == "xla":
            xm.wait_device_ops()
        if change == "shape":
            product = product[:399].sum(0)
        if change != "abandon":
            state.mul_(2).add_(-product if change == "ops" else product).remainder_(7)
        del a, b, product
        let_it_run()
        if device == "xla":
            torch_xla.sync(wait=True)
        seen += on_cpu([state, before])
    return seen


@pytest.mark.parametrize("seed", range(2))
def test_a_wrong_guess_changes_nothing(seed):
    results, kept, dropped = ranks.in_process(on_threads, 2, change_course, "xla", seed)
    assert_close(results, change_course("cpu", seed), 0)
    assert min(kept, dropped) >= 3


def change_course_together(rank):
    return on_threads(2 - rank, change_course, "xla", 2, lambda x: xm.all_reduce(xm.REDUCE_SUM, x))


def test_no_collective_runs_on_a_guess():
    (early, kept, dropped), (usual, _, _) = ranks.run(change_course_together, 2)
    assert_close([early, usual], [change_course("cpu", 2)] * 2, 0)
    assert min(kept, dropped) >= 3


def count_down(device):
    numbers = torch.arange(400 * 4000).view(4000, 400).to(device)
    for n in (5, 4, 3, 2, 1, 5):
        rows = (numbers[3000 - 600 * n :][:1600] // n % 3).float()
        square = rows.T @ rows
        let_it_run()
        if device == "xla":
            torch_xla.sync(wait=True)
    return rows, square


def test_a_guess_may_be_a_divisor_of_zero_or_an_offset_past_the_end():
    results, kept, _ = ranks.in_process(on_threads, 2, count_down, "xla")
    assert_close(results, count_down("cpu"), 0)
    assert kept >= 3


def copy_between_devices():
    here, there = (randn(400, 400, seed=i).sign().to(f"xla:{i}") for i in range(2))
    for _ in range(5):
        total = here @ here @ here + there.to("xla:0")
        let_it_run()
        torch_xla.sync(wait=True)
    return total


def test_a_copy_that_is_queued_behind_it_is_not_read():
    total, kept, _ = ranks.in_process(on_threads, 2, copy_between_devices, devices=2)
    assert_close(total, randn(400, 400).sign().matrix_power(3) + randn(400, 400, seed=1).sign(), 0)
    assert kept > 0


def meet_a_bad_index():
    table, other = (randn(400, 400, seed=i).sign().to("xla") for i in range(2))
    for step in range(5):
        rows = table[(torch.arange(400) + (step == 4)).to("xla")]
        bad, good = rows @ other, table @ other
        del rows
        let_it_run()
        if step < 4:
            torch_xla.sync(wait=True)
    with pytest.raises(IndexError, match="400"):
        torch_xla.sync(wait=True)
    with pytest.raises(IndexError, match="400"):
        bad.cpu()
    return good, executions()


def test_a_bad_index_is_raised_as_usual_and_each_step_counts_as_one_run():
    (good, runs), kept, _ = ranks.in_process(on_threads, 2, meet_a_bad_index)
    assert_close(good, randn(400, 400).sign() @ randn(400, 400, seed=1).sign(), 0)
    assert (runs, kept) == (5, 3)
