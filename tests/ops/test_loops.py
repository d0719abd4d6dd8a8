"""Ops that a device without kernels runs as loops, or as gathers."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import torch_xla
from models import assert_as_eager, assert_differentiates, randn, seeded

pytestmark = pytest.mark.usefixtures("no_fallback")


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("way", ["float64", "bfloat16", "autocast"])
def test_recurrent_layers_in_other_dtypes(kind, way):
    def program(device):
        torch.manual_seed(0)
        dtype = getattr(torch, way.replace("autocast", "float32") if device == "xla" else "float64")
        layer, x = kind(4, 6, 2).bfloat16().to(device, dtype), randn(5, 3, 4).bfloat16()
        with torch.autocast(device, enabled=(way, device) == ("autocast", "xla")):
            output = layer(x.to(device, dtype))[0]
        output.sum().backward()
        assert output.dtype == dtype
        return [each.double() for each in (output, *(p.grad / 10 for p in layer.parameters()))]

    assert_as_eager(program, 1e-9 if way == "float64" else 3e-2)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
@pytest.mark.parametrize("is_cast", [False, True])
def test_a_plain_recurrent_layer_gives_eagers_dtype(nonlinearity, is_cast):
    def program(device):
        layer = seeded(torch.nn.RNN(4, 6, 2, nonlinearity)).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=is_cast):
            return layer(randn(5, 3, 4).to(device))

    assert_as_eager(program, 3e-2 if is_cast else 1e-5)


def test_a_short_packed_sequence_does_not_overflow_after_its_end():
    def program(device):
        layer = torch.nn.RNN(1, 1, nonlinearity="relu", bias=False).to(device)
        torch.nn.init.constant_(layer.weight_ih_l0, 1)
        torch.nn.init.constant_(layer.weight_hh_l0, 1e6)
        x = torch.tensor([[[-1.0], [1.0]]] * 9, device=device)
        output = layer(pack_padded_sequence(x, [9, 1]))[0].data
        return output, torch.autograd.grad(output.sum(), list(layer.parameters()))

    assert_as_eager(program)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_packed_sequences(kind):
    def program(device):
        layer = seeded(kind(3, 5, 2, bidirectional=True)).to(device)
        x = randn(6, 4, 3).to(device).requires_grad_()
        output, last = layer(pack_padded_sequence(x, [2, 6, 1, 2], enforce_sorted=False))
        results = [output.data, *last]
        loss = sum((each * randn(*each.shape).to(device)).sum() for each in results)
        gradients = torch.autograd.grad(loss, [x, *layer.parameters()])
        torch_xla.sync()
        return results, gradients

    assert_as_eager(program, 1e-4)


def test_ctc_loss_of_long_sequences_with_repeats():
    def loss(scores):
        labels = torch.randint(1, 4, (5, 12), generator=torch.Generator().manual_seed(0))
        frames, letters = torch.tensor([[40, 31, 12, 1, 0], [12, 7, 12, 0, 0]]).to(scores.device)
        labels, scores = labels.to(scores.device), scores.log_softmax(2)
        return F.ctc_loss(scores, labels, frames, letters, reduction="none", zero_infinity=True)

    assert_differentiates([(loss, randn(40, 5, 4))])


@pytest.mark.parametrize(
    ("mode", "rank"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bicubic", 3)]
)
def test_grid_sampling(mode, rank):
    x, grid = randn(2, 3, *[4, 1, 5][-rank:]), 1.5 * randn(2, *[3] * rank, rank, seed=1)
    assert_differentiates(
        [
            (lambda x, grid, how=how: F.grid_sample(x, grid, mode, *how), x, grid)
            for how in itertools.product(["zeros", "border", "reflection"], [False, True])
        ]
    )


@pytest.mark.parametrize("rank", [2, 3])
def test_fractional_pooling(rank):
    pool = F.fractional_max_pool2d if rank == 2 else F.fractional_max_pool3d
    samples = randn(2, 3, rank).sigmoid()

    def pooled(x):
        return pool(x, (2, 3, 2)[:rank], (4, 1, 3)[:rank], _random_samples=samples.to(x.device))

    assert_differentiates([(pooled, randn(2, 3, *(9, 8, 7)[:rank]))])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_factorisations_of_many_columns(dtype):
    def factor(device):
        a = torch.randn(2, 80, 70, dtype=dtype, generator=torch.Generator().manual_seed(0)).to(
            device
        )
        normals, weights = torch.geqrf(a)
        linalg, square = torch.linalg, a[:, :70]
        results = [
            linalg.lu(a), linalg.solve(square, a.mT), linalg.qr(a, "complete"), linalg.qr(a.mT),
            normals, weights, linalg.householder_product(normals, weights),
            torch.ormqr(normals, weights, a.mT, False, True),
        ]  # fmt: skip
        torch_xla.sync()
        return results

    assert_as_eager(factor, 1e-8)


@pytest.mark.parametrize(
    "name",
    [
        "hermite_polynomial_h",
        "hermite_polynomial_he",
        "laguerre_polynomial_l",
        "legendre_polynomial_p",
    ],
)
def test_polynomials_of_any_degree(name):
    x, degrees = torch.tensor([-3, -1, 0, 0.3, 1, 9]), torch.tensor([[-1], [0], [1], [2.5], [40]])
    function = getattr(torch.special, name)
    assert_as_eager(
        lambda device: function(*(t.to(device, torch.double) for t in (x, degrees))), 1e-9
    )


@pytest.mark.parametrize("function", [torch.igamma, torch.igammac])
def test_the_incomplete_gamma_function(function):
    x = torch.tensor(
        [-1, 0, 1e-20, 0.3, 1, 7, 50, 990, 1000, 2e5, 2.004e5, 1e30, torch.inf]
    ).double()
    assert_as_eager(lambda device: function(x[:, None].to(device), x.to(device)), 1e-8)
