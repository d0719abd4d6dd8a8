"""Lowerings that OpInfo's samples do not reach, against CPU eager or arithmetic."""

import pytest
import torch
from torch import nn

import torch_xla
from models import assert_as_eager, assert_close, assert_differentiates, compiles, randn, seeded
from torch_xla._rules import special_functions

pytestmark = pytest.mark.usefixtures("no_fallback")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_at_their_limits(dtype):
    limits = torch.iinfo(dtype)

    def compute(device):
        x = torch.tensor([limits.min + 1, 0, 1, 2, 7, 89, limits.max], dtype=dtype, device=device)
        n = torch.tensor([0, 1, 7, 8, 31, 63, 64, 100, -1], device=device).to(dtype)[:, None]
        shifted = x.clone()
        shifted <<= 3
        shifted >>= n[1]
        divisors = n[1:]
        return [
            x << n, x >> n, 1 << x, shifted, x**n, x**5, 3**x, x.gcd(n), x // divisors,
            x % divisors, x.fmod(divisors), x.div(divisors, rounding_mode="trunc"), x.round(),
        ]  # fmt: skip

    assert_as_eager(compute, 0)


def test_an_integer_divided_by_zero_fails_alone():
    x = torch.arange(3).to("xla")
    quotient, kept = 6 // x, x + 1
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        quotient.cpu()
    assert kept.tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", special_functions.PORTABLE)
def test_portable_special_functions_far_and_near(name):
    sizes = torch.cat(
        [torch.logspace(-9, 2.5, 200), torch.tensor([0, 0.5, 1, 13, 20, 25])]
    ).double()
    operands = [torch.cat([sizes, -sizes])]
    if "chebyshev" in name:
        operands = [
            operands[0].clamp(-3, 3),
            torch.tensor([[-1], [0], [1], [2], [7.5], [30]]).double(),
        ]
    expected = getattr(torch.ops.aten, name)(*operands)
    # Eager's own Bessel functions are off by some 1e-7.
    assert_close(special_functions.PORTABLE[name](*operands), expected, 5e-6)


def test_a_failed_factorisation_is_raised_at_its_line():
    with pytest.raises(torch.linalg.LinAlgError, match="positive-definite"):
        torch.linalg.cholesky(-torch.eye(3).to("xla"))
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.linalg.inv(torch.zeros(2, 3, 3).to("xla"))
    with pytest.raises(torch.linalg.LinAlgError, match="converge"):
        torch.linalg.svd(torch.full((3, 3), torch.nan).to("xla"))


def test_solving_and_factoring():
    def compute(device):
        a, b = (randn(2, 3, 3) + 2 * torch.eye(3)).to(device), randn(3, 4).to(device)
        factor, linalg = torch.linalg.cholesky(a @ a.mT), torch.linalg
        return [
            linalg.solve(a, b), linalg.solve(a, b.T, left=False), a.inverse(), a.det(),
            linalg.lu(b), linalg.qr(b), b.cholesky_solve(factor), factor.cholesky_inverse(),
            a.matrix_exp(),
        ]  # fmt: skip

    assert_as_eager(compute, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_gradients_through_an_lu_whatever_the_layout(dtype, monkeypatch):
    if dtype.is_complex:  # Some elementwise ops of complex numbers have no lowering.
        monkeypatch.setenv("LOCKSTEP_FALLBACK", "allow")

    def gradients(device):
        a = (randn(3, 3) + 2 * torch.eye(3)).to(device, dtype).requires_grad_()
        b, linalg = randn(3, 2).to(device, dtype), torch.linalg
        results = [(x.det(), linalg.slogdet(x)[1], linalg.solve(x, b)[0, 1]) for x in (a, a.T)]
        return [torch.autograd.grad(each.real, a) for three in results for each in three]

    assert_as_eager(gradients, 1e-4)


def test_a_gaussian_likelihood_is_one_program():
    def likelihood(device):
        factor = (randn(4, 4).tril(-1) + torch.eye(4)).to(device).requires_grad_()
        normal = torch.distributions.MultivariateNormal(
            factor[0], scale_tril=factor, validate_args=False
        )
        with torch_xla.compile(full_graph=True):
            total = normal.log_prob(randn(5, 4).to(device)).sum() + torch.linalg.slogdet(factor)[1]
            return total, torch.autograd.grad(total, factor)

    assert_as_eager(likelihood, 1e-4)


@pytest.mark.parametrize(("depth", "width"), [(16, 8), (5, 3), (1, 1)])
def test_grouped_products_need_one_program_for_every_routing(depth, width):
    counts = []
    for ends in ([3, 9, 12, 20], [0, 0, 19, 20], [7, 7, 7, 15]):

        def multiply(device, ends=ends):
            x, w = (
                randn(*shape).to(device).requires_grad_()
                for shape in [(20, depth), (4, depth, width)]
            )
            if device == "xla":
                y = torch._grouped_mm(x, w, torch.tensor(ends, dtype=torch.int32).to(device))
            else:
                parts = [rows @ each for rows, each in zip(x.tensor_split(ends), w, strict=False)]
                y = torch.cat([*parts, torch.zeros(20 - ends[-1], width)])
            results = y.detach(), torch.autograd.grad(y.square().sum(), (x, w))
            torch_xla.sync()
            return results

        assert_as_eager(multiply, 1e-4)
        counts.append(compiles())
    assert counts[1] == counts[2]


def test_a_grouped_product_in_a_dtype_that_the_library_lacks():
    x, w = randn(5, 4).double(), randn(2, 4, 4).double()
    found = torch._grouped_mm(x.to("xla"), w.to("xla"), torch.tensor([2, 5]).int().to("xla"))
    assert_close(found, torch.cat([x[:2] @ w[0], x[2:] @ w[1]]))


def test_a_histogram_of_integers():
    x = torch.tensor([0, 3, 3, 7, 2, -1, 8])
    assert_close(torch.histc(x.to("xla"), 8, 0, 7), torch.histc(x.double(), 8, 0, 7).long())


def test_weight_norm_and_the_sign_of_a_complex_number():
    def compute(device):
        layer = seeded(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2))).to(device)
        y = layer(randn(1, 2, 5).to(device))
        z = torch.complex(y, y.relu()).detach()
        return (
            y,
            torch.autograd.grad(y.square().sum(), list(layer.parameters())),
            (z * (y > 0)).sgn(),
        )

    assert_as_eager(compute, 1e-4)


def test_fake_quantisation():
    def compute(device):
        x = (3 * randn(4, 6)).to(device).requires_grad_()
        scales, zeros = (
            torch.tensor([0.1, 0.2, 0.05, 1]).to(device),
            torch.arange(4).int().to(device),
        )
        results = [
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -20, 20),
            torch.fake_quantize_per_tensor_affine(x, scales[1], zeros[1], 0, 15),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, 0, 15),
        ]
        return results, [torch.autograd.grad(each.sum(), x) for each in results]

    assert_as_eager(compute)


def test_the_gpus_parts_of_batch_norm_make_the_whole():
    x, weight, bias, slope = randn(6, 3, 4), randn(3), randn(3, seed=1), randn(6, 3, 4, seed=2)
    inputs, running = [each.requires_grad_() for each in (x, weight, bias)], torch.ones(2, 3)
    y = nn.functional.batch_norm(x, *running, weight, bias, training=True)
    expected = y, torch.autograd.grad(y, inputs, slope), running

    x, weight, bias, slope = (each.detach().to("xla") for each in (*inputs, slope))
    running, counts = torch.ones(2, 3).to("xla"), torch.tensor([8.0, 16]).to("xla")
    parts = map(
        torch.stack,
        zip(*(torch.batch_norm_stats(each, 1e-5) for each in x.split([2, 4])), strict=True),
    )
    stats = torch.batch_norm_gather_stats_with_counts(x, *parts, *running, 0.1, 1e-5, counts)
    sums = torch.batch_norm_backward_reduce(slope, x, *stats, weight, True, True, True)
    gradient = torch.batch_norm_backward_elemt(slope, x, *stats, weight, *sums[:2], counts.int())
    y = torch.batch_norm_elemt(x, weight, bias, *stats, 1e-5)
    assert_close((y, (gradient, *sums[2:]), running), expected, 1e-4)


def test_an_op_that_no_one_has_is_a_clear_error():
    x = torch.ones(2, 3, device="xla")
    with pytest.raises(NotImplementedError, match="no kernel for the CPU either"):
        torch.ops.aten._thnn_fused_gru_cell(x, x, x)


@pytest.mark.parametrize("outputs", [0, 1, 7, 300])
def test_bilinear_takes_few_ops_however_many_its_outputs(outputs):
    inputs = randn(130, 3) / 4, randn(130, 120, seed=1) / 8, randn(outputs, 3, 120, seed=2)
    with torch_xla.explain(quiet=True) as report:
        assert_differentiates([(nn.functional.bilinear, *inputs, randn(outputs))])
    assert sum(cut.ops for cut in report.cuts) < 200
