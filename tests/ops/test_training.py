"""Whole models train as on the CPU, with no fallback."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from models import assert_as_eager, randn, seeded


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(40, 32, padding_idx=0), nn.LayerNorm(32)
        self.qkv, self.head = nn.Linear(32, 96), nn.Linear(32, 40, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, step, device):
        text = (randn(3, 9, seed=step).abs() * 10).long().clamp(max=39).to(device)
        x = self.embed(text[:, :-1])
        q, k, v = self.qkv(self.norm(x)).view(3, 8, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + F.gelu(mixed.transpose(1, 2).flatten(2))
        return F.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten(), ignore_index=1)


class Convnet(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(
                nn.Conv2d(3, 8, 3, padding=1, bias=False),
                nn.BatchNorm2d(8),
                nn.ReLU(True),
                nn.MaxPool2d(3, 2, 1),
            ),
            *(nn.Conv2d(8, 8, 3, groups=8), nn.SiLU(), nn.Conv2d(8, 64, 3, padding=1)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 5)),
        )

    def forward(self, step, device):
        logits = super().forward(randn(4, 3, 8, 8, seed=step).to(device))
        return F.cross_entropy(F.normalize(logits), torch.arange(4, device=device))


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize(
    ("make", "memory_format"),
    [
        (Decoder, torch.preserve_format),
        (Convnet, torch.preserve_format),
        (Convnet, torch.channels_last),
    ],
)
def test_three_steps(make, memory_format):
    def train(device):
        model = seeded(make()).to(device, memory_format=memory_format)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-3)
        losses = []
        for step in range(3):
            optimizer.zero_grad()
            losses.append(model(step, device))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            torch_xla.sync()
        return losses, model.state_dict(), model.eval()(9, device)

    assert_as_eager(train, 1e-4)
