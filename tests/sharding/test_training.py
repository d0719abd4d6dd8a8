"""Sharded training against CPU eager, and what it communicates and holds."""

import functools
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_xla
import torch_xla.distributed.spmd as xs
from meshes import in_spmd_mode, llama, mesh, shard_shapes, sharded
from models import assert_close, compiles, randn, seeded
from torch_xla.distributed.fsdp import checkpoint_module
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
    SpmdFullyShardedDataParallel as FSDPv2,
)


def train(model, place=lambda tokens: tokens):
    """Returns the losses, the optimizer and the last step's report."""
    optimizer, losses, counts = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3), [], []
    for step in range(4):
        with torch_xla.explain(quiet=True) as report:
            tokens = place((randn(8, 12, seed=step) * 100).long() % 64)
            optimizer.zero_grad()
            losses.append(model(tokens, labels=tokens).loss)
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            torch_xla.sync()
        counts.append(compiles())
    assert counts[-1] == counts[1]
    return losses, optimizer, report


def kinds_in(report):
    return {each.kind for each in report.collectives}


@pytest.mark.parametrize("kernels", [0, 1])
@in_spmd_mode
def test_a_split_batch_needs_no_gathering(kernels):
    line = mesh(data=4)
    losses, _, report = train(llama(1).to("xla"), lambda x: sharded(x, line, "data", None))
    assert_close(losses, train(llama(1))[0], 1e-4)
    assert kinds_in(report) == {"all-reduce"}


@pytest.mark.parametrize("kernels", [0])
@in_spmd_mode
def test_a_batch_that_the_devices_do_not_divide_stays_split(kernels):
    line = mesh(data=4)
    losses, _, report = train(llama(1).to("xla"), lambda x: sharded(x[:7], line, "data", None))
    assert_close(losses, train(llama(1), lambda x: x[:7])[0], 1e-4)
    assert kinds_in(report) == {"all-reduce", "collective-permute"}


class Fused(nn.Module):
    """Embedded positions, a class token, one product for q, k and v, and a branch's scale."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(4, 8), nn.Embedding(6, 8)
        self.qkv, self.up, self.down = nn.Linear(8, 24), nn.Linear(8, 32), nn.Linear(32, 8)
        self.scale, self.first = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(1, 1, 8))

    def forward(self, tokens):
        x = self.places(torch.arange(6, device=tokens.device)[None]) + self.words(tokens)
        x = torch.cat([self.first.expand(len(x), 1, 8), x], 1)
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.scale * self.down(self.up(x).tanh())


@pytest.mark.parametrize("kernels", [0, 1])
@in_spmd_mode
def test_fsdp_moves_weights_and_never_the_batch(kernels):
    xs.set_global_mesh(line := mesh(fsdp=4))
    tokens, eager = (randn(2048, 6) * 100).long() % 4, seeded(Fused())
    model = FSDPv2(seeded(Fused()), shard_output=lambda *_: None)
    eager(tokens).square().mean().backward()
    with torch_xla.explain(quiet=True) as report:
        model(sharded(tokens, line, "fsdp", None)).square().mean().backward()
        torch_xla.sync()
    assert_close(*([each.grad for each in own.parameters()] for own in (model, eager)), 1e-4)
    weights = sum(each.nbytes for each in eager.parameters())
    assert sum(each.bytes for each in report.collectives) < 4 * weights


@pytest.mark.parametrize("kernels", [0, 1])
@in_spmd_mode
def test_indices_are_checked_where_they_lie(kernels):
    line, x = mesh(a=4), randn(6, 64, 5)
    places = (randn(6, 64, 3) * 100).long() % 5
    with torch_xla.explain(quiet=True) as report:
        picked = sharded(x, line, None, "a", None).gather(2, sharded(places, line, None, "a", None))
        torch_xla.sync()
    assert_close(picked, x.gather(2, places))
    assert kinds_in(report) == {"all-reduce"}
    places[5, 63, 2] = 5
    with pytest.raises(IndexError):
        x.to("xla").gather(2, sharded(places, line, None, "a", None)).cpu()


@pytest.mark.parametrize("kernels", [0, 1])
@in_spmd_mode
def test_a_join_that_is_reshaped_has_eagers_order(kernels):
    line = mesh(a=4)

    def results(x, y):
        stacks = [torch.stack([x, x.sin(), x.cos()], dim) for dim in range(4)]
        joins = torch.cat([x, y]).view(3, 4, 2, 6), torch.cat([x, y]).view(2, 6, 2, 6)
        along = torch.cat([x, x.exp()], 2)
        views = along.view(4, 2, 1, 4, 3), along.view(4, 2, 3, 4), along.view(2, 2, 2, 2, 6)
        return [each + 1 for each in (*stacks, *joins, *views)]

    x, y = randn(4, 2, 6), randn(8, 2, 6, seed=1)
    found = results(*(sharded(each, line, "a", None, None) for each in (x, y)))
    torch_xla.sync()
    assert_close(found, results(x, y))


@in_spmd_mode
def test_data_and_tensor_parallel():
    grid, model = mesh(data=2, tensor=2), llama(1).to("xla")
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            by_columns = name.split(".")[-2] in ("o_proj", "down_proj")
            xs.mark_sharding(weight, grid, (None, "tensor") if by_columns else ("tensor", None))
    losses, *_ = train(model, lambda x: sharded(x, grid, "data", None))
    assert_close(losses, train(llama(1))[0], 1e-4)
    assert shard_shapes(model.model.layers[0].mlp.up_proj.weight) == {(24, 32)}


@in_spmd_mode
def test_fsdp_keeps_a_quarter_on_each_device():
    xs.set_global_mesh(line := mesh(fsdp=4))
    model = llama()
    model = FSDPv2(
        model,
        auto_wrap_policy=functools.partial(
            transformer_auto_wrap_policy, transformer_layer_cls={type(model.model.layers[0])}
        ),
        auto_wrapper_callable=lambda layer, **options: FSDPv2(checkpoint_module(layer), **options),
    )
    losses, optimizer, report = train(model, lambda x: sharded(x, line, "fsdp", None))
    assert_close(losses, train(llama())[0], 1e-4)
    assert "all-gather" in kinds_in(report)
    for weight in model.parameters():
        state = optimizer.state[weight]
        for each in weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]:
            assert {4 * torch.Size(shape).numel() for shape in shard_shapes(each)} == {
                weight.numel()
            }


@pytest.mark.parametrize("device", ["xla", "meta"])
@in_spmd_mode
def test_a_model_is_never_whole_on_one_device(device):
    xs.set_global_mesh(line := mesh(fsdp=4))
    layers, width = 16, 256
    with torch.device(device):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    model = FSDPv2(model.to_empty(device="xla") if device == "meta" else model)
    for layer in model.module if device == "meta" else ():
        layer.reset_parameters()
    torch_xla.sync(wait=True)
    whole = 4 * layers * width * width
    assert torch.xla.max_memory_allocated() < 0.3 * whole
    assert 0.03 < model[3].weight.std().item() < 0.04
    model(sharded(randn(16, width), line, "fsdp", None)).sum().backward()
    torch_xla.sync(wait=True)
    # The shares of the weights and of their gradients, and a few layers that are whole.
    assert torch.xla.max_memory_allocated() < (0.5 + 5 / layers) * whole


@pytest.mark.parametrize("samples", [8, 6])
@in_spmd_mode
def test_each_kernel_takes_split_operands(samples):
    grid = mesh(data=2, model=2) if samples == 8 else mesh(data=4, model=1)

    def gradients(device):
        convolutions = nn.Conv2d(2, 8, 3), nn.Conv2d(8, 8, 1, groups=2), nn.Conv2d(8, 4, 1)
        layers = nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.LayerNorm(8), nn.RMSNorm(8)
        model = seeded(nn.Sequential(*convolutions, *layers)).to(device)
        x, mask = randn(samples, 2, 10, 18).to(device), randn(samples, 1, 4, 4).to(device)
        y = model(sharded(x, grid, "data", None, None, None) if device == "xla" else x)
        if device == "xla":
            y = xs.mark_sharding_with_gradients(y, grid, ("data", "model", None, None))
        y = nn.functional.scaled_dot_product_attention(y, y.cos(), y.sin(), mask).log_softmax(-1)
        picked = y.gather(3, y.argsort(3)[..., :2])
        found = torch.autograd.grad(picked.sum(), [*model.parameters()])
        torch_xla.sync()
        return y, found, model[3].running_var

    assert_close(gradients("xla"), gradients("cpu"), 1e-3)


@in_spmd_mode
def test_patches_wide_groups_and_complex_views_take_split_samples():
    line = mesh(data=4)

    def gradients(device):
        convolutions = nn.Conv2d(3, 40, 6, 6), nn.Conv2d(40, 24, 3, groups=2)
        model = seeded(nn.Sequential(*convolutions, nn.Flatten(2), nn.RNN(6, 4))).to(device)
        x = randn(8, 3, 24, 30).to(device)
        y = model(sharded(x, line, "data", None, None, None) if device == "xla" else x)[0]
        turned = torch.view_as_real(torch.view_as_complex(y.unflatten(2, (2, 2))) * 1j)
        found = torch.autograd.grad(turned.sin().sum(), [*model.parameters()])
        torch_xla.sync()
        return turned, found

    assert_close(gradients("xla"), gradients("cpu"), 1e-3)


@in_spmd_mode
def test_explain_names_the_line_and_the_bytes_of_a_collective():
    line = mesh(a=4)
    x, weight = sharded(randn(8, 16), line, "a", None), randn(16, 4).to("xla").requires_grad_()
    with torch_xla.explain(quiet=True) as report:
        y = x @ weight
        ordered = x.sort(0).values
        y.backward(torch.ones_like(y))
        torch_xla.sync()
    lines = Path(__file__).read_text().splitlines()
    found = {
        (lines[int(each.line.split(":")[1].split(",")[0]) - 1].strip(), "backward" in each.line)
        for each in report.collectives
    }
    assert found == {("y = x @ weight", True), ("ordered = x.sort(0).values", False)}
    assert f"added all-reduce of {16 * 4 * 4} bytes" in str(report)
    assert_close(ordered, randn(8, 16).sort(0).values)


@in_spmd_mode
def test_split_heads_find_the_keys_that_they_share():
    def results(q, k, v):
        leaves = [x.requires_grad_() for x in (q, k, v)]
        output = nn.functional.scaled_dot_product_attention(*leaves, enable_gqa=True)
        return output, *torch.autograd.grad(output.square().sum(), leaves)

    for key_heads in 1, 2, 4:
        q, (k, v) = randn(2, 8, 9, 4), randn(2, 2, key_heads, 7, 4)
        split = sharded(q, mesh(a=4), None, "a", None, None)
        assert_close(results(split, k.to("xla"), v.to("xla")), results(q, k, v))


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
        functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        functools.partial(torch.optim.SGD, lr=0.1),
    ],
    ids=["adam", "fused", "momentum", "plain"],
)
@in_spmd_mode
def test_an_update_leaves_each_weight_where_it_lies(make):
    grid = mesh(rows=2, columns=2)
    # Even, uneven, on half the devices, transposed in memory, and whole.
    specs = ("rows", "columns"), (("rows", "columns"), None), (None, "rows"), ("rows", None), None
    given = [randn(8, 6), randn(7, 6), randn(4, 5), randn(6, 4).T, randn(3, 3)]

    def run(device):
        weights = [nn.Parameter(each.to(device, copy=True)) for each in given]
        for weight, spec in zip(weights, specs, strict=True):
            if device == "xla" and spec:
                xs.mark_sharding(weight, grid, spec)
        optimizer = make(weights)
        for _ in range(3):
            with torch_xla.explain(quiet=True) as report:
                sum(each.sin().sum() for each in weights).backward()
                optimizer.step()
                optimizer.zero_grad()
                torch_xla.sync()
        return weights, optimizer, report

    weights, optimizer, report = run("xla")
    assert_close(weights, run("cpu")[0], 1e-5)
    assert not report.collectives
    for weight in weights[:4]:
        for state in optimizer.state.get(weight, {}).values():
            assert state.dim() == 0 or shard_shapes(state) == shard_shapes(weight)
