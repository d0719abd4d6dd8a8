"""Small training problems, and the comparison of a device's results with CPU eager's."""

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import torch_xla
from torch_xla.debug import metrics


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def seeded(model, seed=0):
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(0.3 * randn(*parameter.shape, seed=1000 * seed + index))
    return model


def mlp(seed=0):
    return seeded(nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)), seed)


def loss_of(model, step, rank=0, size=8):
    device = next(model.parameters()).device
    data = randn(size, 9, seed=16 * step + rank)
    return nn.functional.mse_loss(model(data[:, :6].to(device)), data[:, 6:].to(device))


def on_cpu(results):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().clone(), results)


def assert_close(got, want, tolerance=1e-5):
    torch.testing.assert_close(
        on_cpu(got), on_cpu(want), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def assert_as_eager(program, tolerance=1e-5):
    """`program(device)` must return on the device what it returns on the CPU."""
    assert_close(program("xla"), program("cpu"), tolerance)


def assert_differentiates(cases, tolerance=2e-4):
    """Each case is a function and its inputs."""

    def program(device):
        results = []
        for function, *inputs in cases:
            leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
            output = function(*leaves)
            slope = randn(*output.shape, seed=9).to(output)
            results.append([output, *torch.autograd.grad(output, leaves, slope)])
        torch_xla.sync()
        return results

    assert_as_eager(program, tolerance)


def compiles():
    """Counts new programs, whether or not the disk had them."""
    return metrics.counter_value("UncachedCompile") or 0


def executions():
    return (metrics.metric_data("ExecuteTime") or [0])[0]
