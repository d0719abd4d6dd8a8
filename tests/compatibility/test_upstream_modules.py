"""The modules that programs written for upstream import."""

import gzip

import pytest
import torch
from torch import nn

import ranks
import torch_xla
import torch_xla.core.xla_model as xm
from models import assert_as_eager, assert_close, loss_of, mlp, randn, seeded
from torch_xla import stablehlo
from torch_xla.debug import profiler
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer
from torch_xla.experimental.custom_kernel import flash_attention, gmm
from torch_xla.utils.checkpoint import checkpoint


def test_flash_attention_with_segments_and_a_bias():
    q, k, v, bias = (randn(1, 2, 6, 6, seed=seed) for seed in range(4))
    segments = torch.tensor([[0, 0, 0, 1, 1, 2]])
    is_seen = (segments == segments.T).tril()
    expected = ((q @ k.mT + bias) / 2).masked_fill(~is_seen, -torch.inf).softmax(-1) @ v
    q, k, v, bias, segments = (each.to("xla") for each in (q, k, v, bias, segments))
    assert_close(flash_attention(q, k, v, True, segments, segments, 0.5, ab=bias), expected)


def test_gmm_takes_sizes():
    x, w = randn(5, 4), randn(2, 4, 4)
    found = gmm(x.to("xla"), w.to("xla"), torch.tensor([2, 3]))
    assert_close(found, torch.cat([x[:2] @ w[0], x[2:] @ w[1]]))


def test_checkpoint_gives_weights_their_gradients():
    def gradients(device):
        model, x = mlp().to(device), randn(4, 6).to(device)
        y = checkpoint(model, x) if device == "xla" else model(x)
        return torch.autograd.grad(y.square().sum(), list(model.parameters()))

    assert_as_eager(gradients)


def train(model, make_optimizer, losses, clip):
    state = None
    for steps in (range(2), range(2, 4)):
        optimizer = make_optimizer(model.parameters())
        if state:
            optimizer.load_state_dict(state)
        for step in steps:
            optimizer.zero_grad()
            losses(step).backward()
            clip()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
        state = optimizer.state_dict()
    return [each.detach().cpu() for each in model.parameters()]


def train_in_shares(rank):
    model = mlp().to("xla")
    return train(
        model,
        lambda weights: ZeroRedundancyOptimizer(weights, torch.optim.AdamW, max_norm=0.1, lr=0.1),
        lambda step: loss_of(model, step, rank),
        clip=lambda: None,
    )


@pytest.mark.timeout(100)
def test_zero_clips_follows_a_schedule_and_resumes():
    model = mlp()
    expected = train(
        model,
        lambda weights: torch.optim.AdamW(weights, lr=0.1),
        lambda step: (loss_of(model, step, 0) + loss_of(model, step, 1)) / 2,
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    )
    assert_close(ranks.run(train_in_shares, 2, group=False), [expected] * 2, 1e-4)


def update_odd_weights(rank):
    """With no rank, as one process does on the mean of three ranks' gradients."""
    device = "cpu" if rank is None else "xla"
    shapes = [(), (1,), (7, 3), (0, 2), (301, 300), (6, 2, 2), (5,), (4,)] * 9
    weights = [randn(*shape, seed=i).to(device).requires_grad_() for i, shape in enumerate(shapes)]
    weights[6] = weights[6].detach().double().requires_grad_()
    weights[7].requires_grad_(False)
    options = {"lr": 0.5, "momentum": 0.9}
    if rank is None:
        optimizer = torch.optim.SGD(weights, **options)
    else:
        optimizer = ZeroRedundancyOptimizer(
            weights, torch.optim.SGD, grad_clipping=False, **options
        )
    for step in range(3):
        optimizer.zero_grad()
        for i, weight in enumerate(weights):
            if weight.requires_grad and (step, i) != (1, 2):
                slope = randn(*weight.shape, seed=step) * (2 if rank is None else rank + 1)
                weight.grad = slope.to(weight)
        weights[5].data.add_(1)
        optimizer.step()
    return [each.detach().cpu() for each in weights]


@pytest.mark.timeout(100)
def test_zero_takes_weights_of_any_shape_and_follows_those_that_are_set():
    found = ranks.run(update_odd_weights, 3, group=False)
    assert_close(found, [update_odd_weights(None)] * 3, 1e-5)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(9, 64), nn.LayerNorm(64)
        self.conv = nn.Conv1d(5, 2, 3)

    def forward(self, ids, scale):
        x = self.norm(self.words(ids) * 0.3 + torch.arange(64) * torch.tensor([0.1]))
        return {"shares": (self.conv(x) * scale).softmax(-1), "ids": ids + 1}


def test_an_exported_model_is_plain_stablehlo_and_runs_on_other_inputs(tmp_path):
    model, ids = seeded(Reader()), torch.tensor([[1, 2, 3, 4, 5]])
    exported = stablehlo.exported_program_to_stablehlo(torch.export.export(model, (ids, randn(1))))
    assert "custom_call" not in exported.get_stablehlo_text()
    others = ids.flip(1), randn(1, seed=1)
    assert_close(exported(*others), model(*others))
    exported.save(tmp_path)
    assert_close(
        stablehlo.StableHLOGraphModule.load(tmp_path)(*others), tuple(model(*others).values())
    )
    with pytest.raises(ValueError, match=r"exported for .*\[1, 5\].* but got .*\[1, 4\]"):
        exported(ids[:, 1:], randn(1))


def test_pending_work_is_printed_and_stays_pending():
    x = (randn(3).to("xla") * 2).tanh()
    xm.optimization_barrier_([x])
    text = xm.get_stablehlo([x])
    assert all(f"stablehlo.{op}" in text for op in ("multiply", "tanh", "optimization_barrier"))
    assert "stablehlo.tanh" in xm.get_stablehlo()
    assert_close(x, (randn(3) * 2).tanh())


def test_fork_rng_and_the_arena():
    with xm.fork_rng():
        x = torch.rand(3, device="xla")
    batches = []
    arena = xm.ToXlaTensorArena(
        lambda some: batches.append(some) or [each.cpu() for each in some], xm.is_xla_tensor
    )
    moved = arena.transform({"a": [x, x], "b": (torch.rand(3, device="xla"), 1)})
    assert ([len(each) for each in batches], moved["a"][0].is_cpu) == ([2], True)
    assert_close(moved["a"][1], moved["b"][0], 0)


def test_a_function_that_is_wrapped_anew_is_still_limited():
    def double(x):
        return x * 2

    kept = [torch_xla.compile(double, max_different_graphs=1)(randn(1).to("xla"))]
    with pytest.raises(RuntimeError, match="more different graphs"):
        kept.append(torch_xla.compile(double, max_different_graphs=1)(randn(2).to("xla")))


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_trace_lands_in_its_folder(tmp_path, is_timed):
    if is_timed:
        profiler.start_server(9012)
        profiler.trace_detached("localhost:9012", tmp_path, duration_ms=0)
        torch_xla.sync()
    else:
        profiler.start_trace(tmp_path)
    assert profiler.trace_me("my span")(torch.neg)(torch.ones(1, device="xla")).item() == -1
    torch_xla.sync() if is_timed else profiler.stop_trace()
    (path,) = tmp_path.glob("plugins/profile/*/*.trace.json.gz")
    assert b"my span" in gzip.decompress(path.read_bytes())
