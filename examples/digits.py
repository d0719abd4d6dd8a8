"""Trains a small convolutional net on scikit-learn's handwritten digits, data-parallel.

CPU_NUM_DEVICES=2 python examples/digits.py
torchrun --nproc-per-node 2 examples/digits.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.distributed.parallel_loader import MpDeviceLoader

EPOCHS = 12
BATCH_SIZE = 32  # For each rank.


def load_data() -> tuple[TensorDataset, TensorDataset]:
    """Every fifth image is held out."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    training = TensorDataset(images[~held_out], labels[~held_out])
    return training, TensorDataset(images[held_out], labels[held_out])


def make_net() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(block(1, 32), block(32, 64), nn.Flatten(), nn.Linear(64 * 2 * 2, 10))


def train(local_rank: int) -> None:
    dist.init_process_group("xla", init_method="xla://")
    device = torch_xla.device()
    torch.manual_seed(0)

    training, held_out = load_data()
    sampler: DistributedSampler[int] = DistributedSampler(training)
    # A short last batch would need a program of its own.
    batches = DataLoader(training, BATCH_SIZE, sampler=sampler, drop_last=True)
    loader = MpDeviceLoader(batches, device)

    net = make_net().to(device)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(loader))

    xm.master_print(f"Training on {dist.get_world_size()} rank(s). The first epoch compiles.")
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        dist.all_reduce(total, dist.ReduceOp.AVG)
        xm.master_print(f"epoch {epoch + 1:2}/{EPOCHS}  loss {total.item() / len(loader):.4f}")

    if dist.get_rank() == 0:
        images, labels = (tensor.to(device) for tensor in held_out.tensors)
        with torch.no_grad():
            accuracy = (net.eval()(images).argmax(1) == labels).float().mean().item()
        print(f"held-out accuracy: {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch_xla.launch(train)
