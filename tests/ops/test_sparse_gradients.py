"""Embeddings with `sparse=True`, against eager's sparse tensors."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import ranks
import torch_xla
from models import assert_as_eager, assert_close, compiles, on_cpu, randn, seeded

pytestmark = pytest.mark.usefixtures("no_fallback")

# The device keeps the rows of a gradient only for the second.
SMALL, LARGE = 9, 2000
KINDS = [optim.SGD, optim.Adagrad, optim.SparseAdam]


class Tables(nn.Module):
    def __init__(self, count, width=12):
        super().__init__()
        self.words = nn.Embedding(count, width, padding_idx=4, sparse=True)
        self.bags = nn.EmbeddingBag(count, width, sparse=True)

    def forward(self, step):
        rows = torch.tensor([[0, 1], [1, 4]], device=self.words.weight.device) + step % 4
        # The first row is looked up, but has no gradient.
        once = self.words(rows).flatten(0, 1)[1:].square().sum()
        return once + self.words(rows[1]).sin().sum() + self.bags(rows).square().sum()


def train(device, kind, count, passes=1, set_to_none=True, before_step=lambda model: None):
    model = seeded(Tables(count)).to(device)
    optimizer = kind(model.parameters(), lr=0.1)
    for step in range(4):
        for part in range(passes):
            model(step + part).backward()
        before_step(model)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        torch_xla.sync()
    return list(model.parameters())


@pytest.mark.parametrize("count", [SMALL, LARGE])
@pytest.mark.parametrize("kind", KINDS)
def test_optimizers_leave_other_rows_alone(kind, count):
    assert_as_eager(lambda device: train(device, kind, count))


@pytest.mark.parametrize("kind", KINDS)
def test_accumulating_into_a_zeroed_gradient(kind):
    assert_as_eager(lambda device: train(device, kind, LARGE, passes=3, set_to_none=False))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.SGD, {"maximize": True, "foreach": False}),
        (optim.Adagrad, {"maximize": True, "lr_decay": 0.5}),
        (optim.Adagrad, {"foreach": False}),
        (optim.SparseAdam, {"maximize": True}),
    ],
    ids=str,
)
def test_options(kind, options):
    assert_as_eager(lambda device: train(device, functools.partial(kind, **options), LARGE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_arithmetic_by_hand(dtype):
    def program(device):
        model = seeded(Tables(LARGE)).to(device, dtype)
        model(0).backward()
        torch_xla.sync()
        weight, gradient = model.words.weight.data, model.words.weight.grad
        results = [gradient.clone()]
        weight -= 0.5 * gradient
        weight.add_(-gradient / 4, alpha=2)
        results += weight, gradient - model.bags.weight.grad, torch.zeros_like(weight) + gradient
        results += (gradient.to_dense()[1:5], gradient.to_dense().t() @ weight)
        return [each.to_dense() for each in results]

    assert_as_eager(program, 5e-2 if dtype == torch.bfloat16 else 1e-5)


def test_absent_rows_stay_absent_whatever_scales_them():
    def program(device):
        words = nn.Embedding(LARGE, 12, sparse=True).to(device)
        words(torch.tensor([3, 5], device=device)).sum().backward()
        return (words.weight.grad * torch.inf).to_dense()

    assert_as_eager(program)


def test_a_gradient_that_is_written_to_in_part_is_a_table():
    model = seeded(Tables(LARGE)).to("xla")
    model(0).backward()
    gradient = model.words.weight.grad
    want = gradient.cpu()
    gradient[7] = want[7] = 3
    assert_close(model.words.weight + gradient, model.words.weight.cpu() + want, 0)
    assert not gradient.zero_().signbit().any()


def test_a_weight_that_starts_as_zeros_stays_a_table():
    words = nn.Embedding(LARGE, 12, sparse=True, _weight=torch.zeros(LARGE, 12, device="xla"))
    words(torch.tensor([3], device="xla")).sum().backward()
    optim.SGD(words.parameters(), lr=1, maximize=True).step()
    assert not words.weight.signbit().any()
    assert (words.weight / 0).isnan().sum() == (LARGE - 1) * 12


def test_a_gradient_has_a_gradient():
    table, rows = randn(LARGE, 12), torch.tensor([3, 5, 3])

    def program(device):
        weight = table.to(device, copy=True).requires_grad_()
        looked_up = nn.functional.embedding(rows.to(device), weight, sparse=device == "xla")
        (slope,) = torch.autograd.grad(looked_up.pow(3).sum(), weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    assert_as_eager(program)


def test_scaling_by_frequency_is_refused_as_in_eager():
    words = nn.Embedding(9, 3, scale_grad_by_freq=True, sparse=True).to("xla")
    with pytest.raises(RuntimeError, match="scale_grad_by_freq"):
        words(torch.tensor([1], device="xla")).sum().backward()


def _steps_on_a_large_table(kind):
    model = Tables(1 << 16, 64).to("xla")
    optimizer = kind(model.parameters(), lr=0.1)
    for step in range(6):
        if step == 3:
            torch.xla.reset_peak_memory_stats()
            memory, programs = torch.xla.memory_allocated(), compiles()
        optimizer.zero_grad(set_to_none=False)
        model(step).backward()
        optimizer.step()
        torch_xla.sync(wait=True)
    held = memory / sum(each.nbytes for each in model.parameters())
    return held, torch.xla.max_memory_allocated() - memory, compiles() - programs


@pytest.mark.timeout(100)
@pytest.mark.parametrize(("kind", "tables"), zip(KINDS, [1, 2, 3], strict=True))
def test_no_table_is_made_for_a_gradient(kind, tables):
    held, rise, new_programs = ranks.in_process(_steps_on_a_large_table, kind)
    assert held == pytest.approx(tables, abs=0.05)
    assert rise < 1 << 20
    assert new_programs == 0


def _with_and_without_reading():
    def read(model):
        for each in model.parameters():
            each.grad.cpu(), each.grad[1].sum().item(), each.grad.norm().item()

    return on_cpu(
        [train("xla", optim.SGD, LARGE, 2, **more) for more in ({}, {"before_step": read})]
    )


@pytest.mark.timeout(100)
def test_reading_a_gradient_changes_no_bit():
    evaluated = {"LOCKSTEP_COMPILE": "never", "LOCKSTEP_HOST_KERNELS": 1, "LOCKSTEP_DUMP_DIR": ""}
    assert_close(*ranks.in_process(_with_and_without_reading, **evaluated), 0)


def _train_on_both_backends(rank):
    results = []
    for device, group in ("xla", None), ("cpu", dist.new_group(backend="gloo")):
        for kind in KINDS:
            model = seeded(Tables(LARGE)).to(device)
            shared = nn.parallel.DistributedDataParallel(model, process_group=group)
            optimizer = kind(model.parameters(), lr=0.1)
            for step in range(3):
                optimizer.zero_grad()
                shared(2 * step + rank).backward()
                optimizer.step()
            results.append(on_cpu(list(model.parameters())))
    return results[: len(KINDS)], results[len(KINDS) :]


@pytest.mark.timeout(100)
def test_ddp_as_on_gloo():
    for ours, theirs in ranks.run(_train_on_both_backends, 2):
        assert_close(ours, theirs)
