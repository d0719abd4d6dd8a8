"""Runs what no compiler can vouch for against eager: `python first_contact.py cuda`."""

import sys
import traceback
import warnings

import torch
import torch.nn.functional as F

import torch_xla
import torch_xla.core.xla_model as xm


def attention(
    key_heads=4, mask=None, dtype=torch.bfloat16, length=300, rows=None, width=64, **options
):
    def attend(q, k, v):
        given = None if mask is None else mask.to(q.device)
        return F.scaled_dot_product_attention(q, k, v, given, enable_gqa=True, **options)

    sizes = (4, rows or length), (key_heads, length), (key_heads, length)
    return attend, [torch.randn(2, *each, width).to(dtype) for each in sizes]


def left_padding(hidden, dtype):
    """As libraries make it for a decoder: the first rows of one sample see no key at all."""
    seen = torch.ones(2, 1, 300, 300, dtype=torch.bool).tril()
    seen[0, ..., :20] = False
    return torch.zeros(seen.shape, dtype=dtype).masked_fill(~seen, hidden)


def convolution(dtype):
    operands = torch.randn(4, 16, 20, 20), torch.randn(32, 4, 3, 3)
    return lambda x, w: F.conv2d(x, w, None, 2, 1, groups=4), [x.to(dtype) for x in operands]


def lstm():
    layer = torch.nn.LSTM(8, 16)
    return lambda x: layer.to(x.device)(x)[0], [torch.randn(50, 3, 8)]


CASES = {
    "a product": lambda: (torch.mm, [torch.randn(64, 64), torch.randn(64, 64)]),
    "causal attention": lambda: attention(is_causal=True),
    "grouped attention in float16": lambda: attention(2, dtype=torch.float16),
    "attention with padding": lambda: attention(mask=torch.rand(2, 1, 1, 300) > 0.3),
    "attention with a mask": lambda: attention(mask=torch.rand(2, 1, 300, 300) > 0.3),
    "attention with a shared mask": lambda: attention(mask=torch.rand(300, 300) > 0.3),
    "attention with long masks": lambda: attention(
        mask=torch.rand(2, 1, 3000, 3000) > 0.3, length=3000
    ),
    "attention with a bias": lambda: attention(mask=torch.randn(1, 4, 300, 300).bfloat16()),
    "attention with hidden rows": lambda: attention(mask=left_padding(-torch.inf, torch.bfloat16)),
    "attention with rows of the lowest number": lambda: attention(
        mask=left_padding(torch.finfo(torch.bfloat16).min, torch.bfloat16)
    ),
    "the same in float16": lambda: attention(
        mask=left_padding(torch.finfo(torch.float16).min, torch.float16), dtype=torch.float16
    ),
    "causal attention with fewer rows": lambda: attention(rows=77, is_causal=True),
    "causal attention with more rows": lambda: attention(length=77, rows=300, is_causal=True),
    "attention of one row": lambda: attention(1, rows=1),
    "narrow attention": lambda: attention(length=197, width=24),
    "wide attention": lambda: attention(width=256, is_causal=True),
    "attention of width 160": lambda: attention(width=160),
    "attention in float32": lambda: attention(dtype=torch.float32, is_causal=True),
    "a convolution in bfloat16": lambda: convolution(torch.bfloat16),
    "a convolution in float32": lambda: convolution(torch.float32),
    "an LSTM": lstm,
    "a sort": lambda: (lambda x: x.sort(stable=True).values, [torch.randn(100_000)]),
}


def compare(make, reference):
    function, operands = make()
    results = []
    for device in (reference, "xla"):
        leaves = [x.to(device, copy=True).requires_grad_() for x in operands]
        output = function(*leaves)
        found = output, *torch.autograd.grad(output, leaves, output.detach())
        torch_xla.sync() if device == "xla" else None
        results.append([each.detach().float().cpu() for each in found])
    for want, got in zip(*results, strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0.03 * want.abs().max().item())


def divide_and_take_roots():
    """Also where the compiler may fuse them into a reduction or a product."""
    x, y = torch.rand(2, 2048, 1024) + 0.5

    def results(x, y):
        unit = torch.eye(1024, device=x.device)
        return x / y, y.reciprocal(), x / x.amax(1, keepdim=True), y @ unit / x

    for got, want in zip(results(x.to("xla"), y.to("xla")), results(x, y), strict=True):
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0)
    torch.testing.assert_close(x.to("xla").sqrt().cpu(), x.double().sqrt().float(), rtol=0, atol=0)


def reduce_among_threads(rank):
    x = torch.ones(3, device=torch_xla.device())
    for _ in range(20):
        x = xm.all_reduce("sum", x / torch_xla.runtime.world_size())
        torch_xla.sync()
    torch.testing.assert_close(x.cpu(), torch.ones(3))


def main(reference):
    # A cuDNN that fails its trial, and a fallback, only warn.
    warnings.filterwarnings("error", "cuDNN's attention|.*runs on the CPU")
    torch.zeros(1, device=reference)  # So that torch's CUDA has its share of the memory.
    checks = {name: lambda make=make: compare(make, reference) for name, make in CASES.items()}
    checks["quotients and roots"] = divide_and_take_roots
    checks["queued collectives"] = lambda: torch_xla.launch(reduce_among_threads, (), "thread")
    failed = False
    for name, check in checks.items():
        try:
            check()
            print(f"{name}: right", flush=True)
        except Exception:
            failed = True
            print(f"{name}: WRONG", traceback.format_exc(), flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
