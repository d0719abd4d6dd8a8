"""Complex numbers as programs use them: through views of their parts, and at their extremes."""

import itertools
import math

import pytest
import torch

from models import assert_as_eager, assert_close, assert_differentiates, randn

pytestmark = pytest.mark.usefixtures("no_fallback")


def numbers(*sizes, seed=0):
    return torch.view_as_complex(randn(*sizes, 2, seed=seed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_rotary_embedding_by_complex_numbers(dtype):
    def rotate(x, angles):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.polar(angles.exp(), angles)).flatten(-2)

    x, angles = randn(2, 3, 7, 38).to(dtype), randn(7, 19, seed=1).to(dtype)
    assert_differentiates(
        [(rotate, x, angles), (lambda x, a: rotate(x.transpose(0, 1) * 2, a), x, angles)]
    )


def test_a_write_to_the_parts_shows_in_the_numbers_and_in_no_copy():
    def program(device):
        x = (numbers(5, 37).to(device) * 2).t()
        before = x.clone()
        torch.view_as_real(x)[1:, :, 0].mul_(3)
        x.imag[2] = 7
        x[3] *= 1j
        return (
            x,
            before,
            x.real + 1,
            torch.view_as_real(before).neg_(),
            x.t().view(torch.int32) != 0,
        )

    assert_as_eager(program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_magnitudes_at_the_extremes(dtype):
    parts = [0.0, -3.0, 1e-30, 2e38, math.inf, -math.inf, math.nan]
    pairs = list(itertools.product(parts, parts))
    x = torch.tensor(pairs, dtype=dtype).to("xla")
    expected = torch.tensor([math.hypot(a, b) for a, b in pairs], dtype=dtype)
    for found in (torch.view_as_complex(x).abs(), torch.hypot(x[:, 0], x[:, 1])):
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-6, atol=0, equal_nan=True)


def test_products_of_every_length():
    for length in (1, 7, 8, 33, 1031):
        x, y = numbers(length), numbers(length, seed=1)
        assert_close(x.to("xla") * y.to("xla"), (x.cdouble() * y.cdouble()).cfloat())
