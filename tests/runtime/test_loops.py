"""Loops on the device, against the same loops in Python on the CPU."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan as torch_scan
from torch.utils.checkpoint import checkpoint

import torch_xla
import torch_xla.distributed.spmd as xs
from meshes import in_spmd_mode, mesh, shard_shapes, sharded
from models import assert_as_eager, assert_close, compiles, executions, randn, seeded
from torch_xla.experimental.fori_loop import fori_loop, while_loop
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers


def by_passes(fn, carry, rows):
    ys = []
    for row in rows:
        carry, y = fn(carry, row)
        ys.append(y)
    return carry, torch.stack(ys)


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.factors = weight.detach(), x.detach()
        return x * weight

    @staticmethod
    def backward(context, gradient):
        return tuple(gradient * each for each in context.factors)


def plain(loop, weight, scaled):
    return lambda carry, x: ((carry @ scaled + x).tanh() * weight[0], carry.softmax(0) * x)


def recomputed(loop, weight, scaled):
    return lambda carry, x: checkpoint(plain(loop, weight, scaled), carry, x, use_reentrant=False)


def custom(loop, weight, scaled):
    return lambda carry, x: (Stashing.apply(carry + x, weight).sin(), x.sum())


def nested(loop, weight, scaled):
    def inner(total, row):
        return (total @ scaled + row * weight[1]).tanh(), total

    return lambda carry, x: (lambda last, ys: (ys + last, last))(*loop(inner, carry[0], x))


@pytest.mark.parametrize("make_body", [plain, recomputed, custom, nested])
def test_scan_has_the_gradients_of_a_python_loop(make_body):
    def program(device):
        loop = scan if device == "xla" else by_passes
        given = randn(4, 4), randn(5, 4, 4, seed=1), randn(4, 4, seed=2) / 2
        first, rows, weight = (each.to(device).requires_grad_() for each in given)
        last, ys = loop(make_body(loop, weight, weight * 0.5), first, rows)
        torch_xla.sync()
        (last.sum() + ys.square().sum()).backward()
        torch_xla.sync()
        return last, ys, first.grad, rows.grad, weight.grad

    assert_as_eager(program, 1e-4)


def test_scan_takes_containers_and_integers():
    def body(carry, row):
        return {"sum": carry["sum"] + row[0], "count": carry["count"] + 1}, [row[0] * 2, None]

    rows = torch.arange(3.0, device="xla").requires_grad_()
    first = {"count": torch.tensor(0, device="xla"), "sum": torch.zeros((), device="xla")}
    last, (doubled, nothing) = scan(body, first, (rows, None))
    (last["sum"] + doubled[1]).backward()
    assert (last["count"].item(), last["sum"].item(), nothing) == (3, 3, None)
    assert (doubled.tolist(), rows.grad.tolist()) == ([0, 2, 4], [1, 3, 1])


def test_each_pass_has_its_own_dropout_and_its_gradient():
    rows = torch.ones(6, 200, device="xla", requires_grad=True)
    _, ys = scan(lambda carry, x: (carry, nn.functional.dropout(x)), None, rows)
    ys.sum().backward()
    assert len({tuple(row) for row in ys.tolist()}) == 6
    assert 0.9 < ys.mean().item() < 1.1
    assert_close(rows.grad, ys, 0)


def test_what_a_loop_cannot_do_is_an_error():
    rows, outside = torch.arange(3, device="xla"), torch.zeros(2, device="xla")
    for body, error, message in [
        (lambda c, x: (c + x.item(), x), RuntimeError, "was cut"),
        (lambda c, x: (c, outside.add_(x)), RuntimeError, "cannot change a tensor from outside"),
        (lambda c, x: (c, x.add_(1)), ValueError, "changes its row"),
        (lambda c, x: (c[:1], x), ValueError, r"given \[\(\(2,\).* returned \[\(\(1,\)"),
        (lambda c, x: (c, outside[x[None]]), RuntimeError, "index was out of bounds"),
    ]:
        with pytest.raises(error, match=message):
            scan(body, outside, rows)[1].cpu()
    with pytest.raises(ValueError, match=r"shapes \[\(3,\), \(2,\)\]"):
        scan(body, outside, (rows, outside))


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.linear, self.norm, self.number = nn.Linear(8, 8), nn.BatchNorm1d(8), number

    def forward(self, x):
        return x + self.norm(self.linear(x).tanh())


def train_layers(device, prepare=lambda layers, x: None):
    layers = seeded(nn.Sequential(*map(Layer, range(5)))).to(device)
    optimizer, counts = torch.optim.SGD(layers.parameters(), 0.1), []
    for step in range(3):
        prepare(layers, x := randn(16, 8, seed=step).to(device))
        optimizer.zero_grad()
        (scan_layers(layers, x) if device == "xla" else layers(x)).square().mean().backward()
        optimizer.step()
        torch_xla.sync()
        counts.append(compiles())
    assert counts[-1] == counts[-2]
    return layers.state_dict()


def test_scan_layers_trains_weights_and_buffers():
    assert_as_eager(train_layers, 1e-4)


@in_spmd_mode
def test_scan_layers_keeps_shardings():
    grid = mesh(data=2, model=2)

    def mark(layers, x):
        sharded(x, grid, "data", None)
        for layer in layers:
            xs.mark_sharding(layer.linear.weight, grid, ("model", None))

    trained = train_layers("xla", mark)
    assert_close(trained, train_layers("cpu"), 1e-4)
    assert shard_shapes(trained["3.linear.weight"]) == {(4, 8)}


def test_layers_that_differ_are_refused():
    x = torch.ones(2, 2, device="xla")
    with pytest.raises(ValueError, match=r"differ in LeakyReLU\.negative_slope"):
        scan_layers([nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)], x)
    with pytest.raises(ValueError, match=r"At 'bias', layer 0 has .* layer 1 has None"):
        scan_layers([nn.Linear(2, 2).xla(), nn.Linear(2, 2, bias=False).xla()], x)


def test_while_loops_take_any_number_of_passes_in_one_program():
    counts, weight = [], torch.tensor(2.0, device="xla", requires_grad=True)
    for passes in 3, 0, 10:
        count, x = torch.tensor(passes).to("xla"), torch.ones(2).to("xla")
        torch_xla.sync(wait=True)
        before = executions()
        results = [
            while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, x * weight), (count, x))[1],
            torch.while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, x * 2), (count, x))[1],
            fori_loop(0, count, lambda x: x + x, x)[1],
        ]
        torch_xla.sync(wait=True)
        counts.append((compiles(), executions() - before))
        assert [each.tolist() for each in results] == [[2**passes] * 2] * 3
    assert (counts[2][0], counts[2][1]) == (counts[1][0], 1)
    with pytest.raises(NotImplementedError, match="no gradient"):
        results[0].sum().backward()


def test_torchs_own_loops_have_gradients():
    def program(device):
        first, rows = (x.to(device).requires_grad_() for x in (randn(3), randn(40, 3, seed=1)))
        with torch_xla.explain(quiet=True) as report:
            last, ys = torch_scan(lambda c, x: ((c + x).tanh(), c * x), first, rows)
            (last.sum() + ys.sum()).backward()
            torch_xla.sync()
        assert sum(cut.ops for cut in report.cuts) < 200
        count = torch.tensor(2).to(device)
        _, y = torch.while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, x.sin()), (count, first))
        return ys, first.grad, rows.grad, torch.autograd.grad(y.sum(), first)

    assert_as_eager(program)
