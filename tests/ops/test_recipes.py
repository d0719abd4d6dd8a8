"""A rule's second call of a kind is remembered, and later ones repeat its nodes without Python."""

import sys

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from models import assert_as_eager, assert_close, compiles, randn
from torch_xla import stablehlo

pytestmark = pytest.mark.usefixtures("no_fallback")
CALLS = 4


def bags(x):
    indices, offsets = (x.detach().flatten().abs() * 9).long() % 6, torch.tensor([0, 0, 5, 17])
    return F.embedding_bag(indices, x, offsets.to(x.device), mode="mean")


FUNCTIONS = {
    "embedding_bag": bags,
    "glu of a slice": lambda x: F.glu(x[1:, :4].T, 0),
    "prelu": lambda x: F.prelu(x, x[0]),
    "with tables on the device": lambda x: F.interpolate(x[None, None], (7, 9), mode="bicubic"),
    "with a library": lambda x: torch.linalg.inv_ex(x + 5 * torch.eye(6, device=x.device))[0],
    "an expanded operand": lambda x: F.smooth_l1_loss(x, x[0].expand(6, 6), beta=0.3),
}


def step(function, seed, device):
    x = randn(6, 6, seed=seed).to(device).requires_grad_()
    y = function(x)
    results = y, *torch.autograd.grad(y.square().sum(), x)
    torch_xla.sync()
    return results


def files_run_by(work):
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        work()
    finally:
        sys.setprofile(None)
    return files


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_later_calls_are_right_and_make_the_same_program(function):
    torch_xla.sync()
    programs = []
    for seed in range(CALLS):
        assert_close(step(function, seed, "xla"), step(function, seed, "cpu"), 1e-4)
        programs.append(compiles())
    assert programs[0] == programs[-1]
    x = randn(6, 6).to("xla").requires_grad_()
    assert not [name for name in files_run_by(lambda: function(x)) if "_rules" in name]


def test_calls_that_differ_in_anything_but_contents_are_told_apart():
    def program(device):
        x, y = randn(4, 4).to(device), randn(4, 4, seed=1).to(device)
        zeros = torch.zeros(4, 4, device=device)
        pairs = [(x, x), (x, y), (zeros, y), (x.T, y), (x[0], y[1]), (x[2], y[1]), (x[:, 1], y[1])]
        pairs += [(x.double(), y.double()), (x.view(2, 8)[:, :4], y[:2]), (x[:2], y[:2])]
        results = [
            F.smooth_l1_loss(a, b, reduction=reduction, beta=beta)
            for a, b in pairs
            for reduction, beta in [("none", 0.5), ("none", 2.0), ("sum", 0.5)]
            for _ in range(CALLS)
        ]
        torch_xla.sync()
        return results

    assert_as_eager(program)


def test_an_export_does_not_repeat_the_platforms_kernels():
    class Inverse(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.inv_ex(x)[0]

    x = randn(5, 5) + 5 * torch.eye(5)
    program = torch.export.export(Inverse(), (x,))
    for _ in range(CALLS):
        with torch.no_grad():
            assert_close(program.module()(x.to("xla").clone()), x.inverse(), 1e-4)
    exported = stablehlo.exported_program_to_stablehlo(program)
    assert "custom_call" not in exported.get_stablehlo_text()
    assert_close(exported(2 * x), x.inverse() / 2, 1e-4)


def test_a_loop_within_a_rule_does_not_cut_the_step():
    edges, keys = torch.arange(5000.0), 2000 * randn(30).abs()
    given = edges.to("xla"), keys.to("xla")
    torch_xla.sync()
    with torch_xla.explain(quiet=True) as report:
        assert_close(torch.searchsorted(*given), torch.searchsorted(edges, keys))
    assert len(report.cuts) == 1


def test_forms_in_place_and_with_out():
    def program(device):
        results = []
        for seed in range(CALLS):
            x = randn(3, 4, seed=seed).log().to(device)
            results += x.nan_to_num(2), torch.nan_to_num(x, 2, out=x.new_empty(4, 3).T)
            results.append(x.nan_to_num_(2))
        return results

    assert_as_eager(program)


def test_a_rule_that_draws_draws_anew():
    ones = torch.ones(200, device="xla")
    masks = [torch._fused_dropout(ones, 0.5)[1].cpu() for _ in range(CALLS)]
    assert len(torch.stack(masks).unique(dim=0)) == CALLS


def test_checks_of_values_are_repeated_too():
    table, indices = randn(5, 2).to("xla"), torch.arange(4).to("xla")
    for _ in range(CALLS):
        F.embedding_bag(indices, table, torch.tensor([0, 2]).to("xla")).cpu()
    with pytest.raises(RuntimeError, match="offsets must start at 0"):
        F.embedding_bag(indices, table, torch.tensor([1, 2]).to("xla")).cpu()


def test_a_rule_that_reads_on_the_host_is_called_every_time(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_FALLBACK", "allow")
    for seed in range(CALLS):
        x = randn(3, 3, seed=seed)
        assert_close(torch.linalg.svdvals(x.to("xla")), torch.linalg.svdvals(x))
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.svdvals(torch.full((3, 3), torch.nan).to("xla"))
