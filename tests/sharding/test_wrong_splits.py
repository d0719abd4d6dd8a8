"""What the plugin's partitioner would get wrong if it were left to itself."""

import itertools

import pytest
import torch
from torch import nn

import torch_xla
from meshes import in_spmd_mode, mesh, shard_at_random, sharded
from models import assert_close, randn, seeded
from torch_xla.experimental.scan import scan


@pytest.mark.parametrize("kernels", [0, 1])
@in_spmd_mode
def test_ops_that_the_partitioner_would_get_wrong(kernels):
    from opinfo import checks

    names = "nn.functional.conv1d nn.functional.conv_transpose1d index_reduce.prod masked.amax sort"
    for name in names.split():
        for check in "float32", "gradient":
            checks.run_check(name, check, 6)


@in_spmd_mode
def test_the_padding_of_uneven_indices_is_scattered_nowhere():
    grid = mesh(a=2, b=2)

    def results(rows, updates):
        table = updates.new_zeros(8, 3).requires_grad_()
        nn.functional.embedding(rows, table).backward(updates.exp())
        places = rows[:, None].expand_as(updates)
        return (
            table.grad,
            rows.new_zeros(8).index_add_(0, rows, torch.ones_like(rows)),
            updates.new_zeros(8, 3).index_put_((rows,), updates + 1),
            updates.new_zeros(8, 3).scatter_add_(0, places, updates + 1),
        )

    for count in 1, 5, 6:
        rows, updates = torch.arange(1, count + 1), randn(count, 3)
        for axis, of_updates in itertools.product(["a", ("a", "b")], [("a", "b"), ("b", None)]):
            found = results(sharded(rows, grid, axis), sharded(updates, grid, *of_updates))
            torch_xla.sync()
            assert_close(found, results(rows, updates))


@in_spmd_mode
def test_rows_taken_by_uneven_indices_can_be_split_anew():
    grid, table = mesh(a=2, b=2), randn(8, 4, 5)
    for count, of_table, of_rows in [
        (3, (None, "a", None), (None, None, "b")),
        (1, (None, "b", None), (None, "b", "a")),
        (7, (None, None, "a"), (None, "b", None)),
    ]:
        rows = torch.arange(count, 0, -1)
        found = sharded(table, grid, *of_table).index_select(0, sharded(rows, grid, ("a", "b")))
        assert_close(sharded(found, grid, *of_rows), table[rows])
    for count in 1, 2:
        rows = torch.arange(1, count + 1)[:, None]
        found = sharded(table[:, 0], grid, None, "b")[sharded(rows, grid, None, "a")]
        assert_close(sharded(found, grid, "a", None, "b"), table[rows, 0])


@in_spmd_mode
def test_a_scatter_along_rows_takes_any_splits():
    grid, table, updates = mesh(a=2, b=2), randn(8, 8), randn(8, 2, seed=1)
    places = (randn(8, 2, seed=2) * 100).long() % 8
    specs = (("a", "b"), None), (None, "b"), ("a", "b"), ("b", None)
    found = [
        sharded(table, grid, *a).scatter_add(
            1, sharded(places, grid, *b), sharded(updates, grid, *c)
        )
        for a, b, c in itertools.product(specs, repeat=3)
    ]
    torch_xla.sync()
    assert_close(found, [table.scatter_add(1, places, updates)] * len(found))


@in_spmd_mode
def test_one_row_is_put_on_its_own_device_alone():
    grid, stored, update = mesh(a=2, b=2), randn(5, 5, 2), randn(1, 5, seed=1)
    for row, accumulates in itertools.product(torch.tensor([[0], [3], [4]]), [False, True]):
        table = sharded(stored.to("xla")[..., 1].T, grid, "a", "b")
        found = table.index_put((row.to("xla"),), update.to("xla"), accumulates)
        assert_close(found, stored[..., 1].T.index_put((row,), update, accumulates))


def split_at_random(function, operands, seed):
    """The result and the gradients, on the CPU if there is no seed."""

    def placed(tensors, kind):
        if seed is None:
            return [each.detach().clone() for each in tensors]
        copies = [each.detach().to("xla", copy=True) for each in tensors]
        for index, each in enumerate(copies):
            shard_at_random(each, f"{seed} {kind} {index}")
        return copies

    leaves = [each.requires_grad_() for each in placed(operands, "operand")]
    result = function(*leaves)
    slopes = placed([randn(*result.shape)], "slope")
    return placed([result, *torch.autograd.grad(result, leaves, slopes)], "result")


@pytest.mark.parametrize("kernels", [0, 1])
@pytest.mark.parametrize(("devices", "sizes"), [(8, (8, 8, 16)), (6, (10, 6, 5))])
@in_spmd_mode
def test_products_take_any_splits_of_factors_and_results(devices, sizes, kernels):
    operands = randn(*sizes), randn(*sizes, seed=1).mT
    found = [split_at_random(torch.bmm, operands, seed) for seed in range(60)]
    torch_xla.sync()
    assert_close(found, 60 * [split_at_random(torch.bmm, operands, None)])


@in_spmd_mode
def test_a_fourier_transform_takes_any_splits():
    def transform(x):
        return torch.fft.fftn(x).real

    operands = [randn(6, 4, 5)]
    found = [split_at_random(transform, operands, seed) for seed in range(8)]
    torch_xla.sync()
    assert_close(found, 8 * [split_at_random(transform, operands, None)], 1e-4)
    with torch_xla.explain(quiet=True) as report:
        rows = torch.fft.fft(sharded(randn(8, 6), mesh(a=4), "a", None))
        torch_xla.sync()
    assert not report.collectives
    assert_close(rows, torch.fft.fft(randn(8, 6)))


@in_spmd_mode
def test_a_result_that_is_an_uneven_argument_leaves_it_split():
    x = sharded(randn(6), mesh(a=4), "a")
    torch_xla.sync()
    assert_close(x.repeat(1), randn(6))


@in_spmd_mode
def test_an_uneven_dim_can_be_divided_as_others_are_dropped():
    grid = mesh(a=4)
    for before, after in ((6, 6, 1), (3, 12)), ((5, 2, 3), (1, 30)):
        found = sharded(randn(*before), grid, "a", None, None).reshape(after) + 1
        assert_close(sharded(found, grid, "a", None), randn(*before).reshape(after) + 1)


@in_spmd_mode
def test_kernels_in_a_loop_take_split_samples_and_weights_from_outside():
    def results(device, place):
        layer = seeded(nn.LSTM(8, 8)).to(device)
        norm = nn.LayerNorm(8).to(device)
        x = norm(layer(place(randn(5, 8, 8)))[0])

        def step(carried, row):
            return norm(carried @ layer.weight_hh_l0[:8] + row).tanh(), row

        last = x[0]
        if device == "xla":
            last = scan(step, last, x)[0]
        else:
            for row in x:
                last = step(last, row)[0]
        return last, torch.autograd.grad(last[:, 0].sum(), [*layer.parameters(), norm.weight])

    found = results("xla", lambda x: sharded(x, mesh(a=4), None, "a", None))
    torch_xla.sync()
    assert_close(found, results("cpu", lambda x: x), 1e-3)
