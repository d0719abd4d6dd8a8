"""Seeded programs of random ops, on operands with every kind of stride."""

import math
import random

import torch
from torch.nn import functional

# These lie on both sides of the lengths at which passes change their tiles.
LENGTHS = [1, 2, 3, 5, 8, 17, 33, 130, 600]
MOST_ELEMENTS = 150_000


class Program:
    """Every op keeps its result's size near 1, and is continuous in the computed values."""

    def __init__(self, seed, device, draws):
        self.rng, self.device, self.draws = random.Random(seed), device, draws
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.rng.choice([torch.float32] * 3 + [torch.float64])

    def run(self, count):
        dims = [self.rng.choice(LENGTHS) for _ in range(self.rng.randint(1, 4))]
        while math.prod(dims) > MOST_ELEMENTS:
            dims.remove(max(dims))
        values = [self.fresh(dims)]
        ops = [getattr(self, name) for name in dir(self) if name.startswith("op_")]
        for _ in range(count):
            x = self.rng.choice(values[-3:])
            result = self.rng.choice(ops)(x if x.dim() else x[None])
            if result.numel() <= MOST_ELEMENTS:
                values.append(result)
        return [values[-1], *self.rng.sample(values, 2)]

    def fresh(self, dims):
        """With its dims in a random order in memory."""
        order = self.rng.sample(range(len(dims)), len(dims))
        x = torch.randn([dims[dim] for dim in order], generator=self.generator, dtype=self.dtype)
        return x.to(self.device).permute([order.index(dim) for dim in range(len(dims))])

    def partner(self, x):
        return self.fresh([self.rng.choice([size, size, 1]) for size in x.shape])

    def indices(self, below, dims):
        return torch.randint(below, dims, generator=self.generator).to(self.device)

    def dim(self, x):
        return self.rng.randrange(x.dim())

    def op_unary(self, x):
        names = ["tanh", "sigmoid", "sin", "erf", "abs", "neg", "relu", "atan"]
        return getattr(torch, self.rng.choice(names))(x)

    def op_binary(self, x):
        return self.rng.choice([torch.add, torch.sub, torch.maximum])(x, self.partner(x)) / 2

    def op_formula(self, x):
        y = self.partner(x)
        return (x * y + x.tanh()) / (1 + y * y) - (-x * x).exp()

    def op_where(self, x):
        return torch.where(self.partner(x) > 0, x, 0.5)

    def op_count(self, x):
        return x + (torch.arange(x.size(-1), device=self.device) % 3).to(x.dtype)

    def op_draw(self, x):
        return functional.dropout(x, 0.3) + torch.rand_like(x) if self.draws else x

    def op_permute(self, x):
        return x.permute(self.rng.sample(range(x.dim()), x.dim()))

    def op_reshape(self, x):
        rows = self.rng.choice([each for each in range(1, 35) if x.numel() % each == 0])
        return x.reshape(rows, -1)

    def op_expand(self, x):
        y = x.unsqueeze(dim := self.dim(x))
        return y.expand(*y.shape[:dim], 3, *y.shape[dim + 1 :])

    def op_slice(self, x):
        start = self.rng.randrange(x.size(dim := self.dim(x))) // 2
        return x[(slice(None),) * dim + (slice(start, None, self.rng.randint(1, 2)),)]

    def op_flip(self, x):
        return x.flip(self.dim(x))

    def op_cat(self, x):
        return torch.cat([x, self.fresh(x.shape), x.cos()], self.dim(x))

    def op_pad(self, x):
        return functional.pad(x, [self.rng.randint(-1, 2), 2], value=0.25)

    def op_reduce(self, x):
        dims = self.rng.sample(range(x.dim()), self.rng.randint(1, x.dim()))
        reduce = self.rng.choice([torch.mean, torch.mean, torch.amax])
        reduced = reduce(self.rng.choice([x, x.tanh() * 2]), dims, keepdim=True)
        return self.rng.choice([reduced.squeeze(), x - reduced])

    def op_product(self, x):
        depth = x.size(-1)
        return x @ self.fresh([depth, self.rng.choice(LENGTHS[:7])]) / depth

    def op_softmax(self, x):
        return x.softmax(self.dim(x))

    def op_sort(self, x):
        return x.sort(self.dim(x)).values

    def op_select(self, x):
        return x.index_select(dim := self.dim(x), self.indices(x.size(dim), [4]))

    def op_gather(self, x):
        return x.gather(dim := self.dim(x), self.indices(x.size(dim), x.shape))

    def op_add_by_index(self, x):
        dims = [*x.shape[: (dim := self.dim(x))], 3, *x.shape[dim + 1 :]]
        return x.index_add(dim, self.indices(x.size(dim), [3]), self.fresh(dims))

    def op_write(self, x):
        y = x.clone()
        self.op_slice(y).mul_(0.5)
        return y


def results(seeds, device, draws=False, count=14):
    found = []
    for seed in seeds:
        torch.manual_seed(seed)
        values = Program(seed, device, draws).run(count)
        flat = torch.cat([value.flatten() for value in values]).cpu()
        found.append([flat, *(value.cpu() for value in values)])
    return found
