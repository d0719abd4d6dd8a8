"""A seed's program: a few steps, each on any of the values before it."""

import dataclasses
import random

import torch

import torch_xla
from fuzz import inputs, steps
from meshes import shard_at_random

STEPS = steps.EXACT | steps.ROUNDED


@dataclasses.dataclass
class Step:
    name: str
    operands: list
    number: float

    def apply(self, values):
        operands = [values[index] for index in self.operands]
        result = STEPS[self.name](*operands, self.number)
        return result.to(values[0].dtype) if self.keeps_dtype(result, values[0]) else result

    @staticmethod
    def keeps_dtype(result, model):
        """From a float to an integer that cannot hold it, a conversion is undefined."""
        return model.is_floating_point() or not result.is_floating_point()


class Program:
    def __init__(self, seed):
        self.seed, rng = seed, random.Random(seed)
        self.is_exact = rng.random() < 0.35
        shape = rng.choice(inputs.LONG_SHAPES if rng.random() < 0.08 else inputs.SHAPES)
        dtype = rng.choice(inputs.INTEGERS if rng.random() < 0.2 else inputs.FLOATS)
        self.inputs = [inputs.tensor(rng, shape, dtype) for _ in range(3)]
        self.weights = inputs.tensor(rng, shape, dtype)
        self.identity = rng.choice(list(steps.IDENTITIES))
        self.steps = []
        # Eager refuses these for their number, each with the values before it.
        self.refused = []
        values = list(self.inputs)
        for _ in range(rng.randint(2, 8)):
            table = steps.EXACT if self.is_exact or rng.random() < 0.3 else steps.ROUNDED
            latest = len(values) - 1
            operands = [rng.choice([latest, rng.randint(0, latest)]) for _ in range(3)]
            step = Step(rng.choice(list(table)), operands, inputs.number(rng))
            try:
                values.append(step.apply(values).expand(shape))
                self.steps.append(step)
            except (RuntimeError, ValueError, OverflowError) as error:
                if "without overflow" in str(error) or "Clamp m" in str(error):
                    self.refused.append((step, list(values)))

    def run(self, device):
        """Returns the last value and the gradients of the inputs."""
        *leaves, weights = copies = [x.to(device, copy=True) for x in (*self.inputs, self.weights)]
        if device == "xla" and torch_xla.runtime.is_spmd():
            for index, each in enumerate(copies):
                shard_at_random(each, len(copies) * self.seed + index)
        values = [x.requires_grad_(x.is_floating_point()) for x in leaves]
        for step in self.steps:
            values.append(step.apply(values).expand(self.weights.shape))
        last = values[-1]
        if not last.requires_grad:
            return [last]
        return [last.detach(), *torch.autograd.grad(last, leaves, weights, materialize_grads=True)]

    def __str__(self):
        listed = "; ".join(f"{each.name} {each.operands} {each.number}" for each in self.steps)
        return f"{self.weights.dtype} {list(self.weights.shape)}: {listed}"
