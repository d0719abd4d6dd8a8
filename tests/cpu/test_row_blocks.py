"""A vocabulary's scores are computed a block of rows at a time, with the bits of the whole."""

import random

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from models import assert_close, on_cpu, randn

pytestmark = pytest.mark.filterwarnings("ignore:this line has compiled")


def plain(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight).flatten(0, 1), labels)


def turned_weight(x, weight, labels):
    return F.cross_entropy(x.flatten(0, 1) @ weight.T.contiguous(), labels, reduction="sum") / 999


def by_matmul(x, weight, labels):
    return F.cross_entropy((x @ weight.T).flatten(0, 1), labels)


def capped(x, weight, labels):
    return F.cross_entropy((F.linear(x, weight) / 3).tanh().flatten(0, 1) * 3, labels)


def weighted_classes(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight).flatten(0, 1), labels, weight[:, 0].detach().abs())


def frozen_weight(x, weight, labels):
    return plain(x, weight.detach(), labels) + weight.square().mean()


def two_heads(x, weight, labels):
    return plain(x, weight, labels) - plain(x.sin(), weight, labels.flip(0)) / 2


def with_bias(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight, weight[:, 0]).flatten(0, 1), labels)


def weighted_by_its_loss(x, weight, labels):
    losses = F.cross_entropy(F.linear(x, weight).flatten(0, 1), labels, reduction="none")
    return (losses / 9).square().mean()


def with_a_penalty(x, weight, labels):
    scores = F.linear(x, weight).flatten(0, 1)
    return F.cross_entropy(scores, labels) + scores.logsumexp(1).square().mean() / 99


IN_BLOCKS = [plain, turned_weight, by_matmul, capped, weighted_classes, frozen_weight, two_heads]
WHOLE = [with_bias, weighted_by_its_loss, with_a_penalty]


def operands(seed):
    """The scores take a little over 64 MB, and a part of the rows is padding."""
    chance = random.Random(seed)
    length, width = chance.randrange(600, 900), chance.randrange(9, 20)
    classes = (17 << 20) // (3 * length) + chance.randrange(50)
    labels = torch.randint(classes, (3 * length,), generator=torch.Generator().manual_seed(seed))
    labels[chance.randrange(length) : 2 * length - 9] = -100
    return randn(3, length, width), randn(classes, width) / 3, labels


def step(loss_of, given, device, cuts=False):
    """Returns the loss and the gradients, and how many bytes the step took."""
    x, weight, labels = (each.to(device, copy=True) for each in given)
    torch_xla.sync(wait=True)
    torch.xla.reset_peak_memory_stats()
    loss = loss_of(x.requires_grad_(), weight.requires_grad_(), labels)
    if cuts:
        torch_xla.sync()
    loss.backward()
    torch_xla.sync(wait=True)
    taken = torch.xla.max_memory_allocated() - torch.xla.memory_allocated()
    return on_cpu([loss, x.grad, weight.grad]), taken


def assert_as_eagers(results, loss_of, given):
    """A mean over so many rows has small gradients."""
    for got, expected in zip(results, step(loss_of, given, "cpu")[0], strict=True):
        assert_close(got / expected.abs().max(), expected / expected.abs().max(), 2e-5)


@pytest.mark.parametrize("loss_of", IN_BLOCKS + WHOLE, ids=lambda each: each.__name__)
def test_a_loss_has_eagers_gradients_and_the_bits_of_a_cut_one(loss_of, no_fallback):
    given = operands((IN_BLOCKS + WHOLE).index(loss_of))
    results, taken = step(loss_of, given, "xla")
    assert_as_eagers(results, loss_of, given)
    assert_close(results, step(loss_of, given, "xla", cuts=True)[0], 0)
    assert (taken < 64 << 20) == (loss_of in IN_BLOCKS)


def test_scores_that_the_program_keeps_are_held_once():
    kept = []

    def keeping(x, weight, labels):
        kept.append(F.linear(x, weight))
        return F.cross_entropy(kept[-1].flatten(0, 1), labels)

    given = operands(20)
    results, taken = step(keeping, given, "xla")
    assert_as_eagers(results, keeping, given)
    assert_close(*on_cpu(kept), 1e-4)
    assert taken < 48 << 20


def test_autocast_gives_the_bits_of_a_cut_step():
    def in_bfloat16(x, weight, labels):
        with torch.autocast("xla", torch.bfloat16):
            scores = F.linear(x, weight)
        return F.cross_entropy(scores.float().flatten(0, 1), labels)

    whole, cut = (step(in_bfloat16, operands(22), "xla", cuts)[0] for cuts in (False, True))
    assert_close(whole, cut, 0)


def test_a_label_out_of_range_is_still_an_error():
    x, weight, labels = operands(21)
    labels[-1] = len(weight)
    with pytest.raises(IndexError, match=f"nll_loss.*{len(weight)}"):
        step(plain, (x, weight, labels), "xla")
