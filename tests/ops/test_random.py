"""Random numbers on the device: their distributions, and what repeats them."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions
from torch.utils.checkpoint import checkpoint

import torch_xla
import torch_xla.core.xla_model as xm
from models import assert_close, compiles, randn

pytestmark = pytest.mark.usefixtures("no_fallback")

COUNT = 40_000
# A true sample's empirical distribution strays further than this with probability 1e-6.
MOST_GAP = (7.25 / COUNT) ** 0.5


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def blank(dtype=torch.float32):
    return torch.empty(COUNT, dtype=dtype, device="xla")


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda: blank().uniform_(-2, 3), distributions.Uniform(-2, 3)),
        (lambda: blank(torch.float64).uniform_(), distributions.Uniform(0, 1)),
        (lambda: blank().normal_(1, 2), distributions.Normal(1, 2)),
        (lambda: blank(torch.bfloat16).normal_(), distributions.Normal(0, 1)),
        (lambda: torch.normal(blank().fill_(1), blank().fill_(3)), distributions.Normal(1, 3)),
        (lambda: blank().log_normal_(0.5, 0.7), distributions.LogNormal(0.5, 0.7)),
        (lambda: blank().exponential_(2), distributions.Exponential(2)),
        (lambda: blank().cauchy_(1, 2), distributions.Cauchy(1, 2)),
    ],
)
def test_continuous_distributions(draw, law):
    sample = draw().cpu().double()
    quantiles = law.cdf(sample)
    assert (quantiles.sort().values - torch.linspace(0, 1, COUNT)).abs().max() < MOST_GAP
    neighbours = torch.corrcoef(torch.stack([quantiles[1:], quantiles[:-1]]))[0, 1]
    assert neighbours.abs() < 5 / COUNT**0.5


WEIGHTS = torch.tensor([1.0, 0.0, 3.0, 4.0])


def rows_of_weights():
    return WEIGHTS.to("xla").expand(COUNT, 4)


@pytest.mark.parametrize(
    ("draw", "weights"),
    [
        (lambda: blank().bernoulli_(0.3), [7, 3]),
        (lambda: torch.bernoulli(blank().fill_(0.8)), [2, 8]),
        (lambda: F.dropout(blank().fill_(0.75), 0.25), [1, 3]),
        (lambda: torch.native_dropout(blank().fill_(0.75), 0.25, True)[0], [1, 3]),
        (lambda: torch.randint(2, 5, (COUNT,), device="xla"), [0, 0, 1, 1, 1]),
        (lambda: blank().geometric_(0.5).clamp(max=3), [0, 2, 1, 1]),
        (lambda: torch.multinomial(WEIGHTS.to("xla"), COUNT, True), WEIGHTS),
        (lambda: torch.multinomial(rows_of_weights(), 1), WEIGHTS),
        (lambda: torch.multinomial(rows_of_weights(), 3)[:, 0], WEIGHTS),
    ],
)
def test_discrete_distributions(draw, weights):
    expected = torch.as_tensor(weights) / sum(weights)
    found = torch.bincount(draw().cpu().flatten().round().long(), minlength=len(weights)) / COUNT
    assert (found - expected).abs().max() < 2 * MOST_GAP
    assert not found[expected == 0].any()


def test_draws_without_replacement_are_distinct():
    assert torch.multinomial(WEIGHTS.to("xla"), 3).sort().values.tolist() == [0, 2, 3]
    order = torch.randperm(COUNT, device="xla").cpu()
    assert order.sort().values.tolist() == list(range(COUNT))
    assert abs((order[1:] > order[:-1]).float().mean() - 0.5) < MOST_GAP


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.multinomial(torch.tensor([1.0, torch.nan], device="xla"), 1),
        lambda: torch.multinomial(torch.zeros(3, device="xla"), 2, True),
        lambda: torch.bernoulli(torch.tensor([1.5], device="xla")),
    ],
)
def test_bad_probabilities_are_an_error(draw):
    with pytest.raises(RuntimeError, match="probabilit"):
        draw().cpu()


def three_draws(between=lambda x: None, **options):
    draws = []
    for size in (5, 1, 7):
        draws.append(torch.rand(size, device="xla", **options))
        between(draws[-1])
    return torch.cat(draws).tolist()


def test_a_seed_repeats_draws_wherever_the_graph_is_cut():
    seen = []
    for between in (lambda x: None, lambda x: x.cpu(), lambda x: torch_xla.sync()):
        torch.manual_seed(5)
        seen.append(three_draws(between))
    torch_xla.manual_seed(5)
    assert seen == [three_draws()] * 3
    assert len({*seen[0], *three_draws()}) == 26


def test_state_can_be_saved_and_restored():
    three_draws()
    state = torch.tensor(xm.get_rng_state(), dtype=torch.int64)
    with torch.random.fork_rng(device_type="xla"):
        expected = three_draws()
    assert three_draws() == expected
    xm.set_rng_state(int(state))
    assert three_draws() == expected


def test_a_generator_is_a_stream_of_its_own():
    generator, default = torch.Generator("xla").manual_seed(3), xm.get_rng_state()
    state = generator.get_state()
    expected = three_draws(generator=generator)
    assert xm.get_rng_state() == default
    assert three_draws(generator=generator.set_state(state)) == expected
    with pytest.raises(RuntimeError, match=r"torch.Generator\('xla'\)"):
        three_draws(generator=torch.Generator())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    x = randn(256).to("xla").requires_grad_()
    y = checkpoint(lambda x: F.dropout(x.exp(), 0.5).square(), x, use_reentrant=reentrant)
    three_draws()
    y.sum().backward()
    assert 64 < (y == 0).sum().item() < 192
    assert_close(x.grad, 2 * y)


def test_a_loop_of_draws_stops_compiling():
    draws = []
    for step in range(6):
        if step == 2:
            before = compiles()
        draws.append(torch.randn(8, device="xla").sum().item())
    assert (compiles(), len(set(draws))) == (before, 6)
