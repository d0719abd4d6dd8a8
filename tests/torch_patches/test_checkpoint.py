"""Activation checkpointing gives eager's gradients, and saves memory as it does there."""

import functools

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import scripts
from models import assert_as_eager, randn, seeded


def keep_products(_context, op, *_args, **_kwargs):
    return op == torch.ops.aten.mm.default


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": functools.partial(
                checkpoint.create_selective_checkpoint_contexts, keep_products
            ),
        },
    ],
    ids=["reentrant", "not reentrant", "selective"],
)
def test_gradients_are_eagers(options):
    def run(device):
        attention = seeded(nn.MultiheadAttention(8, 2)).to(device)
        x = randn(3, 5, 16).to(device).requires_grad_()
        mask = (randn(1, 5) > 1).to(device).expand(5, 5)

        def block(query, key, mask):
            return attention(query, key, key, attn_mask=mask, need_weights=False)[0].tanh()

        y = x.transpose(0, 1)[..., ::2]
        for _ in range(2):
            y = checkpoint.checkpoint(block, y, y, mask, **options)
        y.square().sum().backward()
        return x.grad, attention.in_proj_weight.grad

    assert_as_eager(run)


PEAK = """
    from torch.utils.checkpoint import checkpoint
    layers = [torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh()) for _ in range(36)]
    blocks = [torch.nn.Sequential(*layers[i : i + 6]).to("xla") for i in range(0, 36, 6)]
    x = torch.ones(2**17, 16).to("xla").requires_grad_()
    before = xm.get_memory_info()["bytes_used"]
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=sys.argv[1] == "1") if sys.argv[1:] else block(x)
    x.square().mean().backward()
    torch_xla.sync(wait=True)
    say((xm.get_memory_info()["peak_bytes_used"] - before) >> 20)
"""


@pytest.mark.parametrize(
    "variables",
    [{"LOCKSTEP_COMPILE": "never"}, {"LOCKSTEP_COMPILE": "always"}, {"LOCKSTEP_HOST_KERNELS": 0}],
    ids=["evaluated", "compiled", "as for an accelerator"],
)
def test_the_peak_falls(variables, tmp_path):
    script = scripts.write(tmp_path, PEAK)
    plain, *checkpointed = (
        int(scripts.run(script, *argv, **variables)[1].split()[-1]) for argv in ([], [0], [1])
    )
    assert max(checkpointed) < 0.7 * plain
