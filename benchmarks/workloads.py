"""Four training workloads in plain PyTorch, and the library jobs in the same form.

Every model maps a batch to its loss.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, ...]


class Mlp(nn.Module):
    """160 small parameters: the cost is dispatch and the optimizer, not arithmetic."""

    def __init__(self, depth: int = 40, width: int = 128) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        for norm, layer in zip(self.norms, self.layers, strict=True):
            x = x + 0.1 * F.relu(layer(norm(x)))
        return F.mse_loss(x, target)


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        qkv = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Gpt(nn.Module):
    VOCAB, LENGTH, HEADS = 4096, 128, 4

    def __init__(self, depth: int = 4, width: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(self.VOCAB, width)
        self.position = nn.Parameter(0.02 * torch.randn(self.LENGTH, width))
        self.blocks = nn.Sequential(*(DecoderBlock(width, self.HEADS) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, self.VOCAB, bias=False)

    def forward(self, tokens: Tensor, target: Tensor) -> Tensor:
        logits = self.head(self.norm(self.blocks(self.embed(tokens) + self.position)))
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def _resnet18(outputs: int) -> nn.Module:
    from torchvision.models import resnet18  # Slow to import; two workloads never need it.

    return resnet18(num_classes=outputs)


class Resnet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = _resnet18(1000)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.net(images), labels)


def _gather(x: Tensor) -> Tensor:
    parts = [torch.ones_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


class Moco(nn.Module):
    """Momentum contrast: collectives and a host read inside forward. Needs a process group."""

    queue: Tensor
    pointer: Tensor

    def __init__(self, features: int = 128, slots: int = 32000) -> None:
        super().__init__()
        self.query = _resnet18(features)
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(features, slots), dim=0))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.int64))

    def forward(self, query_images: Tensor, key_images: Tensor, order: Tensor) -> Tensor:
        q = F.normalize(self.query(query_images), dim=1)
        k = self._encode_keys(key_images, order)
        positive = torch.einsum("nc,nc->n", q, k).unsqueeze(1)
        negative = torch.einsum("nc,cs->ns", q, self.queue.clone())
        logits = torch.cat([positive, negative], dim=1)
        logits /= 0.07
        self._enqueue(k)
        return F.cross_entropy(logits, torch.zeros(len(q), dtype=torch.int64, device=q.device))

    @torch.no_grad()
    def _encode_keys(self, images: Tensor, order: Tensor) -> Tensor:
        for slow, fast in zip(self.key.parameters(), self.query.parameters(), strict=True):
            slow.mul_(0.999).add_(fast.mul(0.001))
        # Each rank arrives with its own order, so a broken broadcast changes the loss.
        order = order.clone()
        dist.broadcast(order, src=0)
        rank, ranks = dist.get_rank(), dist.get_world_size()
        keys = F.normalize(self.key(_gather(images)[order.view(ranks, -1)[rank]]), dim=1)
        return _gather(keys)[order.argsort().view(ranks, -1)[rank]]

    @torch.no_grad()
    def _enqueue(self, keys: Tensor) -> None:
        keys = _gather(keys)
        start = int(self.pointer)
        self.queue[:, start : start + len(keys)] = keys.T
        self.pointer[0] = (start + len(keys)) % self.queue.shape[1]


def _mlp_batch(rng: torch.Generator, ranks: int, size: int) -> Batch:
    return torch.randn(size, 128, generator=rng), torch.randn(size, 128, generator=rng)


def _gpt_batch(rng: torch.Generator, ranks: int, size: int) -> Batch:
    text = torch.randint(Gpt.VOCAB, (size, Gpt.LENGTH + 1), generator=rng)
    return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def _resnet_batch(rng: torch.Generator, ranks: int, size: int) -> Batch:
    return torch.randn(size, 3, 64, 64, generator=rng), torch.randint(1000, (size,), generator=rng)


def _moco_batch(rng: torch.Generator, ranks: int, size: int) -> Batch:
    query, key = (torch.randn(size, 3, 64, 64, generator=rng) for _ in range(2))
    return query, key, torch.randperm(size * ranks, generator=rng)


ADAMW = {"lr": 1e-3, "weight_decay": 1e-2}
SGD = {"lr": 0.003, "momentum": 0.9, "weight_decay": 1e-4}


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    make_batch: Callable[[torch.Generator, int, int], Batch]
    batch_size: int
    adamw: bool
    max_grad_norm: float | None = None
    is_fused: bool = False
    rate: float | None = None
    bf16: bool = False
    is_random: bool = False

    def model(self) -> nn.Module:
        """The same CPU weights on every call."""
        torch.manual_seed(0)
        return self.make_model()

    def batches(self, rank: int = 0, ranks: int = 1, size: int | None = None) -> list[Batch]:
        """Four CPU batches to cycle through; they differ between ranks."""
        rng = torch.Generator().manual_seed(1 + rank)
        return [self.make_batch(rng, ranks, size or self.batch_size) for _ in range(4)]

    def updater(self, model: nn.Module, fused: bool = False) -> Callable[[], None]:
        """A function that applies the model's gradients. The caller clears them."""
        params = [p for p in model.parameters() if p.requires_grad]
        kind, settings = (torch.optim.AdamW, ADAMW) if self.adamw else (torch.optim.SGD, SGD)
        settings = settings | {"lr": self.rate or settings["lr"]}
        optimizer = kind(params, **settings, fused=fused or self.is_fused or None)

        def update() -> None:
            if self.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(params, self.max_grad_norm)
            optimizer.step()

        return update


WORKLOADS = {
    "mlp": Workload(Mlp, _mlp_batch, 64, adamw=True),
    "gpt": Workload(Gpt, _gpt_batch, 8, adamw=True, max_grad_norm=1.0),
    "resnet": Workload(Resnet, _resnet_batch, 16, adamw=False),
    "moco": Workload(Moco, _moco_batch, 16, adamw=False),
}


class ByName(nn.Module):
    """For a model that takes its inputs by name, and returns its loss among other things."""

    def __init__(self, net: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.net, self.names = net, names

    def forward(self, *batch: Tensor) -> Tensor:
        return self.net(**dict(zip(self.names, batch, strict=True)))["loss"]


def find(name: str) -> Workload:
    if name in WORKLOADS:
        return WORKLOADS[name]
    from library_jobs import JOBS  # Slow to import.

    job = JOBS[name]
    return Workload(
        lambda: ByName(job.model(), list(job.batch(torch.Generator()))),
        lambda rng, ranks, size: tuple(job.batch(rng).values()),
        batch_size=0,
        adamw=True,
        max_grad_norm=1.0,
        is_fused=True,
        rate=1e-4,
        bf16=job.bf16,
        is_random=job.is_random,
    )
