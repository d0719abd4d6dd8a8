"""Two steps of training, on the CPU and then on the device."""

import copy

import torch
from torch.utils._pytree import tree_map_only

import torch_xla
from models import assert_close
from torch_xla.debug import metrics


def assert_trains_as_eager(model, batch, loss_of, tolerance=1e-3):
    """`loss_of(model, batch)` must draw nothing on the device. Prints the fallbacks."""

    def train(device):
        own, losses = copy.deepcopy(model).to(device).train(), []
        weights = [each for each in own.parameters() if each.requires_grad]
        before = [each.detach().clone() for each in weights]
        optimizer = torch.optim.SGD(weights, lr=0.01)
        torch.manual_seed(1)
        for _ in range(2):
            optimizer.zero_grad()
            loss = loss_of(own, tree_map_only(torch.Tensor, lambda x: x.to(device), batch))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            torch_xla.sync()
            losses.append(loss.item())
        moves = [(new - old).flatten() for new, old in zip(weights, before, strict=True)]
        return torch.tensor(losses), torch.cat(moves).detach().cpu()

    expected_losses, expected_moves = train("cpu")
    metrics.clear_counters()
    losses, moves = train("xla")
    assert expected_losses.isfinite().all()
    assert_close(losses, expected_losses, tolerance)
    assert (moves - expected_moves).norm() < 10 * tolerance * expected_moves.norm()
    if fallbacks := metrics.executed_fallback_ops():
        print("fallbacks:", *fallbacks)
