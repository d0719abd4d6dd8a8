"""torch.compile, torch.export and flex_attention, against CPU eager."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import torch_xla
from models import assert_as_eager, assert_close, mlp, randn, seeded


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        heads = (each.view(x.size(0), -1, 2, 4).transpose(1, 2) for each in self.qkv(x).split(8, 2))
        return nn.functional.scaled_dot_product_attention(*heads, is_causal=True).square().mean()


@pytest.mark.parametrize(
    "options", [{}, {"backend": "openxla"}, {"mode": "reduce-overhead", "dynamic": True}], ids=str
)
def test_shapes_may_change(options):
    def train(device):
        model = seeded(Attention()).to(device)
        run = torch.compile(model, fullgraph=True, **options) if device == "xla" else model
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, shape in enumerate([(6, 4), (3, 4), (2, 7)]):
            optimizer.zero_grad()
            run(randn(*shape, 8, seed=step).to(device)).backward()
            optimizer.step()
            torch_xla.sync()
        return model.state_dict()

    assert_as_eager(train)


@pytest.mark.parametrize("backend", ["inductor", "openxla"])
def test_a_checkpoint_repeats_its_dropout(backend):
    def dropped(x):
        return checkpoint(lambda y: nn.functional.dropout(y).square(), x, use_reentrant=False)

    x = torch.ones(200, device="xla", requires_grad=True)
    y = torch.compile(dropped, backend=backend, fullgraph=True)(x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4}
    assert_close(x.grad, 2 * y)


def test_an_export_takes_any_batch():
    model, batch = seeded(Attention()).to("xla"), torch.export.Dim("batch")
    exported = torch.export.export(model, (randn(5, 4, 8).to("xla"),), dynamic_shapes=[{0: batch}])
    assert_close(exported.module()(randn(3, 4, 8).to("xla")), seeded(Attention())(randn(3, 4, 8)))


def test_a_graph_for_the_cpu_still_reaches_inductor(monkeypatch):
    from torch._inductor import compile_fx

    graphs = []
    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda graph, *_, **__: graphs.append(graph) or graph
    )
    assert_close(torch.compile(mlp())(randn(2, 6)), mlp()(randn(2, 6)))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["plain", "compiled"])
def test_flex_attention_with_a_mask_a_learnt_bias_and_grouped_heads(wrap, no_fallback):
    def attend(device):
        shapes = [(2, 4, 20, 16), (2, 2, 20, 16), (2, 2, 20, 16), (4,)]
        inputs = [
            randn(*shape, seed=i).to(device).requires_grad_() for i, shape in enumerate(shapes)
        ]
        *qkv, slopes = inputs
        if device == "xla":
            mask = create_block_mask(
                lambda b, h, i, j: (i >= j) & (i - j < 5), None, None, 20, 20, device
            )
            output = wrap(flex_attention)(
                *qkv, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask, enable_gqa=True
            )
        else:
            gap = torch.arange(20) - torch.arange(20)[:, None]
            bias = (slopes[:, None, None] * gap).masked_fill((gap > 0) | (gap <= -5), -torch.inf)
            output = nn.functional.scaled_dot_product_attention(*qkv, bias, enable_gqa=True)
        return output, torch.autograd.grad(output.square().sum(), inputs)

    assert_as_eager(attend, 1e-4)
