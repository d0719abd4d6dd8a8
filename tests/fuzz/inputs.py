"""Tensors and numbers that OpInfo's samples lack."""

import sys

import torch

FLOATS = [torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SHAPES = [(1, 1), (3, 7), (4, 41), (17, 16), (2, 300), (64, 5)]
LONG_SHAPES = [(1, 100_000), (3, 20_011), (30_000, 2)]
NUMBERS = [0, 1, -1, 2, 3, 7, 0.1, 0.3, 0.5, -2.5, 1e-8, 1e-20, 1e20]
NUMBERS_OUT_OF_RANGE = [256, -200, 70_000, 2**31, sys.maxsize, 1e5, 1e39, -1e39]


def number(rng):
    return rng.choice(NUMBERS_OUT_OF_RANGE if rng.random() < 0.2 else NUMBERS)


def tensor(rng, shape, dtype):
    source = torch.Generator().manual_seed(rng.getrandbits(32))
    normal = torch.randn(shape, generator=source, dtype=torch.float64)
    uniform = torch.rand(shape, generator=source, dtype=torch.float64)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        widest = (limits.min, limits.max)
        low, high = rng.choice([(0, 3), (max(-9, limits.min), 10), widest])
        return torch.randint(low, high, shape, generator=source, dtype=dtype)
    reach = 4 if dtype == torch.float16 else 30
    kinds = {
        "plain": normal,
        "positive": uniform,
        "scaled": normal * 10 ** rng.uniform(-reach, reach),
        "of every size": normal * 10 ** (reach * (2 * uniform - 1)),
        "tied": normal.round(),
        "equal": torch.full_like(normal, rng.choice([1, 3, 0.1, 1e4])),
        "far from zero": normal + 1000,
        "masked by zeros": normal * (uniform < 0.5),
        "masked as logits": normal.masked_fill(uniform < 0.3, rng.choice([-torch.inf, -1e4])),
    }
    return rng.choice(list(kinds.values())).to(dtype)
