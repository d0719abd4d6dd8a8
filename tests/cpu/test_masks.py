"""Indexing by a mask reads the mask on the host, and leaves the rest on the device."""

import random

import pytest
import torch

import torch_xla
from models import assert_close, randn
from torch_xla.debug import metrics

pytestmark = pytest.mark.filterwarnings("ignore::torch_xla.PerformanceWarning")


def random_index(seed):
    """Returns an array, and for each run of its dims a slice, a mask or integers."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [chance.choice([1, 2, 3, 7]) for _ in range(chance.randint(1, 4))]
    first = chance.randrange(len(shape))
    end = chance.randint(first + 1, len(shape))
    mask = torch.rand(shape[first:end], generator=generator) < chance.choice([0, 0.4, 0.4, 1])

    def other(size):
        kinds = slice(None), slice(1, None), torch.tensor([-1]), size - 1
        return chance.choice(kinds)

    before, after = ([other(size) for size in sizes] for sizes in (shape[:first], shape[end:]))
    return randn(*shape, seed=seed), [*before, mask, *after]


def read_and_written(seed, device):
    x, index = random_index(seed)
    place = "cpu" if seed % 4 == 0 else device
    index = tuple(each.to(place) if torch.is_tensor(each) else each for each in index)
    x = x.to(device).requires_grad_()
    chosen, changed = x[index], x * 2
    changed[index] = chosen.sin()
    changed[index] += 1
    return chosen, changed, *torch.autograd.grad(changed.square().sum() + chosen.sum(), x)


def test_masks_among_other_indices():
    for seed in range(150):
        assert_close(read_and_written(seed, "xla"), read_and_written(seed, "cpu"))


def test_what_a_mask_chooses_from_stays_pending():
    x, mask = randn(5, 3), torch.tensor([True, False, True, True, False])
    on_device, its_mask = x.to("xla"), mask.to("xla")
    torch_xla.sync(wait=True)
    metrics.clear_all()
    chosen = on_device.exp()[its_mask]
    assert metrics.counter_value("EvaluatedPrograms") is None
    assert metrics.counter_value("aten::index") == 1
    assert_close(chosen, x.exp()[mask])


def test_a_mask_of_another_shape_gets_eagers_error():
    with pytest.raises(IndexError, match=r"shape of the mask \[4\]"):
        randn(5, 3).to("xla")[torch.ones(4, dtype=torch.bool, device="xla")]


def test_a_forbidden_fallback_changes_nothing(no_fallback):
    x = torch.zeros(3, device="xla")
    with pytest.raises(NotImplementedError, match="a mask as an index"):
        x[torch.tensor([True, False, True]).to("xla")] = torch.ones(2, device="xla")
    assert x.tolist() == [0, 0, 0]
