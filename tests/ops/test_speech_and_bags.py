"""Ops whose lengths are data: they must neither cut a step nor compile it again."""

import pytest
import torch
import torch.nn.functional as F

from models import assert_as_eager, compiles, randn

pytestmark = pytest.mark.usefixtures("no_fallback")


def ctc(device, frames, letters, labels=((1, 2, 2, 3), (4, 1, 0, 0)), **options):
    scores = randn(7, 2, 5).to(device).requires_grad_()
    lengths = (torch.tensor(each).to(device) for each in (frames, letters))
    loss = F.ctc_loss(scores.log_softmax(2), torch.tensor(labels).to(device), *lengths, **options)
    return torch.cat([loss.flatten(), torch.autograd.grad(loss.sum(), scores)[0].flatten()]).cpu()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "none", "labels": (1, 2, 2, 3, 4, 1)},
        {"reduction": "sum", "zero_infinity": True, "frames": [3, 5]},
    ],
)
def test_ctc_loss(options):
    assert_as_eager(lambda device: ctc(device, **{"frames": [7, 5], "letters": [4, 2]} | options))


def test_other_lengths_need_no_compile():
    ctc("xla", [7, 5], [4, 2])
    before = compiles()
    assert_as_eager(lambda device: ctc(device, [6, 7], [3, 0]))
    assert compiles() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([8, 5], [4, 2]), "must fit"),
        (([7, 5], [5, 2]), "must fit"),
        (([7, 5], [1, 1], (1, 2, 3)), "must fit"),
        (([7, 5], [1, 1], ((1,), (5,))), "not one of the classes"),
    ],
)
def test_ctc_loss_checks_its_data(arguments, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        ctc("xla", *arguments)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode):
    def program(device):
        table = randn(6, 3).to(device).requires_grad_()
        words, offsets = (torch.tensor(x).to(device) for x in ([1, 5, 1, 0, 2, 2], [0, 3, 3]))
        bags = F.embedding_bag(words, table, offsets, mode=mode, padding_idx=0)
        return bags, torch.autograd.grad(bags.square().sum(), table)

    assert_as_eager(program)
