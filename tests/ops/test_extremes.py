"""Numbers for which a rewritten formula, a narrow sum or a careless cast gives another answer."""

import sys

import pytest
import torch
from torch import nn

from fuzz import checks
from models import assert_as_eager, randn

pytestmark = pytest.mark.usefixtures("no_fallback")


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_the_gradient_of_a_quotient_never_squares_the_divisor(size):
    def run(device):
        a, b = ((size * randn(64, seed=seed)).to(device).requires_grad_() for seed in (0, 1))
        return torch.autograd.grad(a / b, [a, b], torch.ones_like(a))

    assert_as_eager(run, 0)


def test_a_product_has_one_value():
    def run(device):
        x = randn(30, 20).to(device) * 0.3
        return x - x.min(), x - x.T.contiguous().T, (x * 1e10 - 1e10 * x.amax(1, True)).amax(1)

    assert_as_eager(run, 0)


def test_the_mean_of_equal_whole_numbers_is_that_number():
    for count in (7, 41, 47, 55):
        rows = torch.arange(1.0, 11)[:, None].repeat(1, count).to("xla")
        assert rows.mean(1).tolist() == list(range(1, 11))
        assert rows.var(1).tolist() == [0] * 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_by_index_do_not_stall(dtype):
    index = torch.zeros(4096, dtype=torch.long, device="xla")
    ones = torch.ones(4096, 2, dtype=dtype, device="xla")
    table = torch.zeros(2, 2, dtype=dtype, device="xla", requires_grad=True)
    totals = [
        table.index_add(0, index, ones),
        table.index_put((index,), ones, accumulate=True),
        table.scatter_add(0, index[:, None].expand(-1, 2), ones),
        table.put(index, ones[:, 0], accumulate=True),
        torch.autograd.grad(table[index], table, ones)[0],
    ]
    assert [each[0, 0].item() for each in totals] == [4096] * 5


@pytest.mark.parametrize(
    "product",
    [
        torch.dot,
        lambda a, b: a[None] @ b,
        lambda a, b: a[None, None] @ b[None, :, None],
        lambda a, b: a.expand(2, -1) @ b,
        lambda a, b: a @ b.expand(2, -1).T,
    ],
)
def test_a_long_product_of_vectors(product):
    a = torch.full((1 << 22,), 0.1, device="xla")
    assert product(a, torch.ones_like(a)).flatten()[0].item() == pytest.approx(0.1 * len(a), 1e-3)


@pytest.mark.parametrize("length", [1, 2, 37, 5000])
def test_a_running_sum_of_sizes_never_falls(length):
    sizes = (randn(3, length, 2) * 10).exp()
    totals = sizes.to("xla").cumsum(1).cpu()
    assert (totals.diff(dim=1) >= 0).all()
    torch.testing.assert_close(totals, sizes.cumsum(1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32])
@pytest.mark.parametrize("number", [256, -1, -200, 65535, sys.maxsize])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: x.clamp(max=n),
        lambda x, n: x.clamp_min(n),
        lambda x, n: x.clamp_(0, n),
        lambda x, n: x.add(x, alpha=n),
        lambda x, n: nn.functional.threshold(x, 1, n),
        lambda x, n: x < n,
    ],
)
def test_a_number_beyond_the_dtype_does_what_it_does_in_eager(call, number, dtype):
    def outcome(device):
        try:
            return call(torch.tensor([0, 5, 100], dtype=dtype, device=device), number).tolist()
        except RuntimeError:
            return "refused"

    assert outcome("xla") == outcome("cpu")


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("view", [torch.t, torch.detach, lambda x: x[1:]])
def test_parameters_that_share_memory_get_every_update(optimizer, view):
    def run(device):
        first = nn.Parameter(randn(4, 6).to(device))
        second = nn.Parameter(view(first.data))
        stepper = optimizer([first, second], lr=0.05)
        for _ in range(3):
            stepper.zero_grad()
            (first.square().sum() + second.sin().sum()).backward()
            stepper.step()
        return first

    assert_as_eager(run)


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_seeded_programs_agree_with_eager(first, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_FALLBACK", "allow")
    assert [each for seed in range(first, first + 30) for each in checks.findings(seed)] == []


@pytest.mark.parametrize("number", [0.1, 70_000.1, 3e38])
def test_equal_numbers_have_no_spread(number):
    x = torch.full((2, 300), number).to("xla")
    assert x.var(1).tolist() == x.std(1).tolist() == [0, 0]
    if number < 1e30:
        assert not torch.nn.functional.layer_norm(x, [300]).any()


def test_a_deviation_whose_square_is_out_of_range():
    x = torch.tensor([[1e25, 3e25], [1e-25, 3e-25]])
    torch.testing.assert_close(x.to("xla").std(1).cpu(), x.std(1), rtol=1e-6, atol=0)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_and_its_slope_level_off_far_from_zero(approximate):
    x = torch.tensor([-98.0, -1e6, 98, 1e6], device="xla", requires_grad=True)
    y = torch.nn.functional.gelu(x, approximate=approximate)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 0, 98, 1e6], [0, 0, 1, 1])


def test_a_mask_may_take_a_number_that_half_cannot_hold():
    x = torch.ones(2, dtype=torch.half).to("xla")
    assert torch.where(x < 0, x, -1e9).tolist() == [-torch.inf] * 2


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_scattered_mean_whose_count_does_not_fit_the_dtype(dtype):
    places = torch.arange(6).repeat_interleave(torch.tensor([100, 127, 130, 255, 256, 300]))
    terms = (torch.arange(len(places)) % 7).to(dtype)

    def program(device):
        start = torch.zeros(7, dtype=dtype, device=device)
        given = 0, places.to(device), terms.to(device), "mean"
        return [start.scatter_reduce(*given, include_self=each) for each in (True, False)]

    assert_as_eager(program)


@pytest.mark.parametrize("op", [torch.mul, torch.div])
def test_a_single_integer_factor_need_not_fit_16_bits(op):
    x, count = torch.tensor([0.05, 49_920], dtype=torch.half), torch.tensor([100_000])
    assert_as_eager(
        lambda device: [op(x.to(device), count.to(device)), op(count.to(device), x.to(device))]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_are_exact_at_powers_of_their_base(dtype):
    for log, base, exponents in (torch.log2, 2, range(-100, 100)), (torch.log10, 10, range(11)):
        powers = torch.tensor([float(base) ** each for each in exponents], dtype=dtype)
        assert log(powers.to("xla")).tolist() == list(exponents)


def test_triangles_by_diagonals_far_outside_the_matrix():
    x = torch.arange(1.0, 71).view(2, 5, 7)
    for diagonal in -(2**40), -(2**31), -6, -5, -4, 0, 6, 7, 2**31 - 1, 2**32 + 1:
        below = torch.arange(7) - torch.arange(5)[:, None] - diagonal
        assert torch.equal(x.to("xla").tril(diagonal).cpu(), x * (below <= 0))
        assert torch.equal(x.to("xla").triu(diagonal).cpu(), x * (below >= 0))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.uint32, torch.uint64])
def test_searches_take_dtypes_that_eager_has_no_kernel_for(dtype):
    edges, keys = (torch.tensor(each).to(dtype).to("xla") for each in ([0, 0, 1], [1, 0]))
    assert torch.searchsorted(edges, keys).tolist() == [2, 0]
    assert torch.bucketize(keys, edges, right=True).tolist() == [3, 2]
