"""16-bit floats round as they do in eager, and autocast works."""

import operator

import pytest
import torch
import torch.nn.functional as F

import torch_xla.amp
from models import assert_as_eager, assert_close, loss_of, mlp, randn


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "combine",
    [
        *(operator.add, operator.sub, operator.mul, operator.truediv, operator.lt, operator.iadd),
        lambda x, number: number - x,
        lambda x, number: x.clamp(min=number),
        lambda x, number: x.masked_fill(x > 0, number),
        lambda x, number: (x * number + number) * x,
        lambda x, number: x * torch.tensor(number, device=x.device),
        lambda x, number: x + torch.tensor(number, device=x.device),
    ],
)
def test_python_scalars_round_as_in_eager(combine, dtype):
    def run(device):
        return [
            combine(randn(4096).to(device, dtype), number) for number in (0.1, 1.001, 1e-3, 257)
        ]

    assert_as_eager(run, 0)


@pytest.mark.parametrize("steps", [1, 5])
def test_logspace_rounds_its_ends_as_eager_does(steps):
    def ends(device):
        return torch.logspace(4.3, 1.1, steps, dtype=torch.bfloat16, device=device)[[0, -1]]

    assert_as_eager(ends, 0)


def test_a_chunked_loss_accumulates_in_float32():
    def run(device):
        x, weight = (randn(rows, 64, seed=rows).to(device, torch.bfloat16) for rows in (16, 32))
        target = torch.arange(16, device=device)
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=4)
        return F.linear_cross_entropy(x, weight, target, reduction="none", options=options)

    assert_as_eager(run)


@pytest.mark.parametrize("length", [20_011, 300_000])
def test_a_long_thin_product_of_equal_terms_does_not_drift(length):
    term = torch.tensor(5.3788)
    left = term.expand(3, length).contiguous().to("xla")
    for product in left @ left.T, left @ left.T.contiguous(), left[:1] @ left.T:
        assert (product.cpu() / (length * term.double() ** 2) - 1).abs().max() < 5e-5


def test_nan_is_never_dropped():
    def run(device):
        x = randn(4, 64).index_fill(1, torch.tensor([17]), torch.nan).to(device)
        return (
            x.amax(1),
            x.min(),
            x.argmax(1),
            x.relu(),
            x.clamp(0, 1),
            x.softmax(1),
            x.sort().values,
        )

    assert_as_eager(run)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64]
)
def test_the_greatest_numbers_are_not_taken_for_infinities(dtype):
    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    others = [torch.inf, -torch.inf, torch.nan] if dtype.is_floating_point else [-1]
    # Long enough for the evaluator's chains.
    x = torch.tensor([limits.min, limits.max, 0, *others, 1], dtype=dtype).repeat(300)
    for op in torch.isposinf, torch.isneginf, lambda x: x.nan_to_num(2, 3, 4):
        assert torch.equal(op(x.to("xla")).cpu(), op(x))


@pytest.mark.parametrize(
    "autocast", [lambda: torch.autocast("xla"), lambda: torch_xla.amp.autocast(torch_xla.device())]
)
def test_autocast_multiplies_in_bfloat16_and_keeps_losses_and_gradients_wide(autocast):
    x, model, eager = randn(8, 6).to("xla"), mlp().to("xla"), mlp()
    with autocast():
        low = model(x)
        wide = low.softmax(1), low.sum(), F.layer_norm(low, (3,)), torch.addcmul(low, low, x[:, :3])
        attended = F.scaled_dot_product_attention(*[x[None, None]] * 3)
        loss = loss_of(model, 0)
    with torch.autocast("cpu"):
        expected = loss_of(eager, 0)
    assert {low.dtype, attended.dtype} == {torch.bfloat16}
    assert {each.dtype for each in (*wide, model(x))} == {torch.float32}
    loss.backward()
    expected.backward()
    assert_close((loss, model[0].weight.grad), (expected, eager[0].weight.grad), 1e-2)


def test_amp_autocast_refuses_other_dtypes():
    with pytest.warns(UserWarning, match="float16"):
        disabled = torch_xla.amp.autocast("xla", dtype=torch.float16)
    with disabled:
        assert mlp().to("xla")(randn(1, 6).to("xla")).dtype == torch.float32


def test_the_grad_scaler_skips_an_overflow():
    def train(device):
        model, scaler = mlp().to(device), torch.amp.GradScaler(device, growth_interval=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, factor in enumerate([1, torch.inf, 1, 1]):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), scaler.get_scale()

    assert_as_eager(train)


@pytest.mark.usefixtures("no_fallback")
def test_a_grad_scaler_skips_a_step_that_overflows():
    def train(device):
        model = mlp().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler, scales = torch.amp.GradScaler(device, growth_interval=2), []
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (1e38 if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return model.state_dict(), scales

    assert_as_eager(train)
