"""The regression problem that each framework trains on, and eager's answer to it."""

import os
from pathlib import Path

import torch

from models import assert_close, mlp, randn

FOLDER = Path(os.environ.get("FOLDER", "."))
RATE = 0.1
ROWS = [(row[:6], row[6:]) for row in randn(64, 9)]


def loss_of(model, batch):
    assert batch[0].device.type == "xla"
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def check(model, rows_in_step=16):
    """`model` has made one pass over the rows, in order."""
    eager = mlp()
    optimizer = torch.optim.SGD(eager.parameters(), RATE)
    for inputs, targets in torch.utils.data.DataLoader(ROWS, rows_in_step):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(eager(inputs), targets).backward()
        optimizer.step()
    assert_close(list(model.parameters()), list(eager.parameters()))


def passed():
    os.write(1, b"rank passed\n")
