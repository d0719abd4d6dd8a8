"""Gathers, scatters and views that are recorded in another way where their layout allows."""

import random

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from models import assert_as_eager, assert_close, assert_differentiates, compiles, randn

pytestmark = pytest.mark.usefixtures("no_fallback")


def indexed_cases():
    chance = random.Random(0)
    for seed in range(24):
        shape = [chance.choice([1, 2, 5, 19]) for _ in range(chance.randint(1, 4))]
        dim = chance.randrange(len(shape))
        sizes = [size if chance.random() < 0.7 else chance.randint(1, size) for size in shape]
        sizes[dim] = chance.choice([1, 7])
        distinct = [size if chance.random() < 0.4 else 1 for size in sizes]
        places = torch.randint(shape[dim], distinct, generator=torch.Generator().manual_seed(seed))
        yield randn(*shape, seed=seed), dim, places, randn(*sizes, seed=seed + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_indices_that_are_expanded_along_any_dims(dtype):
    def program(device):
        results = []
        for x, dim, places, terms in indexed_cases():
            # Whole numbers, whose sums are exact in any order.
            x, terms = ((3 * each).round().to(device, dtype) for each in (x, terms))
            index = places.to(device).expand(terms.shape)
            results += x.gather(dim, index), x.scatter_add(dim, index, terms)
            results += x.scatter(dim, index, 2), x.scatter_reduce(dim, index, terms, "amax")
        torch_xla.sync()
        return results

    assert_as_eager(program, 0)


def test_an_expanded_index_is_still_checked():
    index = torch.tensor([[0], [3]]).to("xla").expand(2, 4)
    with pytest.raises((IndexError, RuntimeError), match="gather"):
        randn(3, 4).to("xla").gather(0, index).cpu()


def test_overlapping_windows():
    chance, cases = random.Random(0), []
    for _ in range(16):
        row = chance.choice([1, 2, 6])
        sizes = [3, chance.randint(1, 4), row * chance.randint(1, 3)]
        strides = [row * chance.randint(1, 5), row * chance.randint(0, 2), chance.choice([1, 1, 2])]
        order, offset = chance.sample(range(3), 3), chance.choice([0, 1, row])
        layout = [sizes[i] for i in order], [strides[i] for i in order], offset
        cases.append((lambda x, layout=layout: x.as_strided(*layout) * 2, randn(12, 12)))
    assert_differentiates(cases)


def test_one_program_selects_each_step_of_a_sequence():
    def program(device):
        x, results, programs = randn(3, 1, 6, 4).to(device), [], []
        for step in range(4):
            y = (x.transpose(0, 3) * 2).contiguous()
            y[:, :, step] += y[step, 0, 5]
            results.append([y[:, :, step + 1].clone(), y[step].clone(), y[..., step % 3].clone()])
            torch_xla.sync()
            programs.append(compiles())
        assert programs[1] == programs[-1]
        return results

    assert_as_eager(program, 0)


def test_unfold_and_fold():
    chance, cases = random.Random(0), []
    for _ in range(8):
        image = chance.randint(9, 12), chance.randint(9, 12)
        kernel = chance.choice([(1, 1), (3, 3), (2, 4), (8, 8)])
        dilation = 1 if kernel == (8, 8) else chance.choice([1, (2, 1)])
        window = kernel, dilation, chance.choice([0, (1, 2)]), chance.choice([1, 2, (3, 1)])
        x = randn(*chance.choice([(), (2,)]), 3, *image)
        cases.append((lambda x, window=window: F.unfold(x, *window), x))
        cases.append((lambda y, given=(image, *window): F.fold(y, *given), F.unfold(x, *window)))
    assert_differentiates(cases)


VIEWS = [
    lambda x: x[1],
    lambda x: x[1, 3:],
    lambda x: x[:, 1:, 1],
    lambda x: x[0].permute(1, 0, 2),
    lambda x: x[1, ::3],
    lambda x: x[:, :, 1:, ::3],
    lambda x: x.flatten()[5:-11].view(-1, 16),
    lambda x: x.diagonal(1, 1, 3),
]


def update_a_few(view, chance, seed):
    """Its numbers are whole, so their sums are exact in any order and dtype."""
    dim = max(range(view.dim()), key=view.size)
    distinct = torch.tensor(chance.sample(range(view.size(dim)), 2), device=view.device)
    index = chance.choice([distinct, distinct[:1].repeat(2)])
    sizes = view.narrow(dim, 0, 2).shape
    values = randn(*sizes, seed=seed).mul(9).round().to(view)
    spread = index.view(-1, *[1] * (view.dim() - 1 - dim)).expand(sizes)
    corner = [torch.tensor([[0], [n - 1]], device=view.device) for n in view.shape[:2]]
    chance.choice(
        [
            lambda: view.index_copy_(dim, distinct, values),
            lambda: view.index_add_(dim, index, values, alpha=2),
            lambda: view.index_fill_(dim, index, seed),
            lambda: view.index_put_(corner, values.flatten()[0], accumulate=True),
            lambda: view.scatter_add_(dim, spread, values),
            lambda: view.scatter_reduce_(dim, spread, values, "amax", include_self=False),
            lambda: view.scatter_reduce_(dim, spread, values * 2, "mean", include_self=False),
            lambda: view.copy_(view.flip(dim).index_add(dim, index, values)),
        ]
    )()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_few_updates_within_a_view_of_a_buffer(dtype):
    def program(device):
        chance, results = random.Random(0), []
        for seed in range(48):
            x = randn(2, 61, 3, 16).mul(9).round().to(device, dtype)
            earlier = x[1, 2:4].clone()
            update_a_few(VIEWS[seed % len(VIEWS)](x), chance, seed)
            results += x, earlier
        torch_xla.sync()
        return results

    assert_as_eager(program, 0)


def test_an_update_of_one_layer_can_be_written_to_another():
    def program(device):
        x = randn(3, 40, 4).to(device)
        x[2] = x[0].index_fill(0, torch.tensor([5], device=device), 1)
        return x

    assert_as_eager(program, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_few_updates_of_a_16_bit_table_are_summed_in_float32(dtype):
    table, rows = randn(50_000, 2).to(dtype), torch.tensor([7, 49_999, 7] * 1500)
    ones = torch.ones(len(rows), 2, dtype=dtype)
    got = table.to("xla").index_add(0, rows.to("xla"), ones.to("xla"))
    assert_close(got, table.float().index_add(0, rows, ones.float()).to(dtype), 0)


def test_overlapping_windows_that_are_as_many_as_their_memory_are_not_overwritten():
    def program(device):
        windows = (randn(8).to(device) + 1).as_strided((2, 2, 2), (5, 1, 1))
        return windows.index_fill(2, torch.tensor([0], device=device), 3)

    assert_as_eager(program, 0)
