"""Attention beyond eager's fused op. Without kernels, these are loops over blocks of rows."""

import random

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from models import assert_as_eager, assert_close, assert_differentiates, randn

pytestmark = pytest.mark.usefixtures("no_fallback")
attend = F.scaled_dot_product_attention


def operands(rows, columns, heads=4, key_heads=4, value_width=8):
    shapes = (heads, rows, 8), (key_heads, columns, 8), (key_heads, columns, value_width)
    return [randn(2, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def test_shared_heads_other_widths_and_ranks():
    def grouped(*given):
        return attend(*given, is_causal=True, enable_gqa=True)

    assert_differentiates(
        [
            (grouped, *operands(197, 197, key_heads=2)),
            (grouped, *operands(1, 9, key_heads=1)),
            (attend, *operands(130, 7, key_heads=1, value_width=3)),
            (attend, *(each[0] for each in operands(140, 33))),
        ]
    )


def test_heads_that_the_caller_has_repeated():
    """Libraries repeat each in its place. Other repeats look much like that."""

    def repeated(x, count, dim):
        copies = x.unsqueeze(dim).expand(*x.shape[:dim], count, *x.shape[dim:])
        return copies.reshape(len(x), -1, *x.shape[2:])

    def case(batch, rows, columns, key_heads, value_heads, dim):
        def run(query, key, value):
            key, value = (repeated(x, 6 // x.size(1), dim) for x in (key, value))
            return attend(query, key, value, randn(batch, 1, rows, columns).to(query.device))

        shapes = (6, rows), (key_heads, columns), (value_heads, columns)
        return run, *(randn(batch, *shape, 8, seed=seed) for seed, shape in enumerate(shapes))

    assert_differentiates(
        [
            case(2, 70, 67, 2, 2, dim=2),
            case(1, 1, 9, 3, 3, dim=2),
            case(3, 5, 1, 1, 1, dim=2),
            case(2, 5, 7, 2, 3, dim=2),
            case(2, 5, 7, 2, 2, dim=1),
        ]
    )


@pytest.mark.parametrize("dims", [(150, 20), (2, 1, 1, 20), (4, 150, 1), (2, 4, 150, 20)])
def test_a_mask_has_a_gradient(dims):
    assert_differentiates([(attend, *operands(150, 20), randn(*dims, seed=4))])


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo().min])
def test_rows_that_are_masked_throughout(hidden):
    mask = torch.zeros(131, 6).index_fill(0, torch.tensor([0, 130]), hidden)

    def masked(q, k, v):
        return attend(q, k, v, mask.to(q.device), enable_gqa=True)

    # Eager's decomposition is the one that keeps the length of such a row.
    with torch.nn.attention.sdpa_kernel(
        [torch.nn.attention.SDPBackend.MATH, torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION]
    ):
        assert_differentiates([(masked, *operands(131, 6, key_heads=2))])


def by_formula(q, k, v, factors):
    scores = q @ k.repeat_interleave(2, 1).mT / q.size(-1) ** 0.5
    later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return (scores.masked_fill(later, -torch.inf).softmax(-1) * factors) @ v.repeat_interleave(2, 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 6e-2)])
@pytest.mark.parametrize("share", [0.3, 1.0])
def test_dropout_draws_what_dropout_of_the_weights_would(dtype, tolerance, share):
    given, slope = [x.to(dtype) for x in operands(150, 140, key_heads=2)], randn(2, 4, 150, 8)
    torch_xla.manual_seed(3)
    factors = F.dropout(torch.ones(2, 4, 150, 140, device="xla"), share).cpu()
    assert (factors == 0).float().mean().item() == pytest.approx(share, abs=0.01)

    def results(leaves, output):
        gradients = torch.autograd.grad(output, leaves, slope.to(output))
        return [each.float() for each in (output, *gradients)]

    ours = [x.to("xla").requires_grad_() for x in given]
    torch_xla.manual_seed(3)
    got = results(ours, attend(*ours, None, share, True, enable_gqa=True))
    exact = [x.float().requires_grad_() for x in given]
    assert_close(got, results(exact, by_formula(*exact, factors)), tolerance)


def test_dropout_with_any_sizes_strides_and_masks():
    chance = random.Random(0)
    for round_ in range(8):
        rows, keys = chance.randint(1, 220), chance.randint(1, 220)
        given = operands(rows, keys, key_heads=2, value_width=chance.randint(1, 21))
        if round_ % 2:
            given = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in given]
        bias = randn(*chance.choice([(rows, keys), (2, 1, 1, keys), (1, 4, rows, keys)]))
        bias[..., : keys // 3] = -torch.inf
        torch_xla.manual_seed(round_)
        factors = F.dropout(torch.ones(2, 4, rows, keys, device="xla"), 0.25).cpu()

        def dropping(q, k, v, bias, factors=factors, seed=round_):
            if q.is_xla:
                torch_xla.manual_seed(seed)
                return attend(q, k, v, bias, 0.25, enable_gqa=True)
            k, v = (x.repeat_interleave(2, 1) for x in (k, v))
            return ((q @ k.mT / 8**0.5 + bias).softmax(-1) * factors) @ v

        assert_differentiates([(dropping, *given, bias)])


def test_a_gradient_of_the_gradient():
    def penalty(device):
        x, _, _ = (each.to(device).requires_grad_() for each in operands(5, 5))
        bias = randn(5, 5).to(device).requires_grad_()
        output = attend(x, x, x[..., :3], bias)
        first = torch.autograd.grad(output.square().sum(), (x, bias), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), (x, bias))

    assert_as_eager(penalty, 2e-4)
