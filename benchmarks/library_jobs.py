"""Architectures from transformers and torchvision, and their batches."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass

os.environ.update(USE_HUB_KERNELS="NO", HF_HUB_OFFLINE="1")

import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import Tensor, nn

hf.logging.set_verbosity_error()

Batch = dict[str, Tensor]
VOCAB = 8192


@dataclass(frozen=True)
class Job:
    model: Callable[[], nn.Module]
    batch: Callable[[torch.Generator], Batch]
    steps: int = 12
    bf16: bool = False
    new_tokens: int = 0  # Generates in place of training.
    is_random: bool = False  # With dropout, the engines' losses differ.


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.net(images), labels)}


class UNet(nn.Module):
    """A denoiser of the kind that diffusion models have, with group norm and upsampling."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()
        self.first = nn.Conv2d(3, widths[0], 3, padding=1)
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList(self.block(outer, inner) for outer, inner in pairs)
        self.up = nn.ModuleList(self.block(inner + outer, outer) for outer, inner in pairs[::-1])
        self.last = nn.Conv2d(widths[0], 3, 3, padding=1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for width in (inputs, outputs):
            layers += nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)
        return nn.Sequential(*layers)

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        x, skipped = self.first(images), []
        for block in self.down:
            skipped.append(x)
            x = block(F.avg_pool2d(x, 2))
        for block, mode in zip(self.up, itertools.cycle(("nearest", "bilinear"))):
            x = block(torch.cat([F.interpolate(x, scale_factor=2, mode=mode), skipped.pop()], 1))
        return {"loss": F.mse_loss(self.last(x), images)}


def text(rows: int, shortest: int, longest: int, classes: int = 0) -> Callable[..., Batch]:
    """Each batch is as long as its longest row, as the usual collators pad it."""

    def batch(rng: torch.Generator) -> Batch:
        width = int(torch.randint(shortest, longest + 1, (), generator=rng))
        lengths = torch.randint(width // 2, width + 1, (rows, 1), generator=rng)
        lengths[0] = width
        mask = torch.arange(width) < lengths
        ids = torch.randint(3, VOCAB, (rows, width), generator=rng)
        labels = ids[:, 0] % classes if classes else ids.masked_fill(~mask, -100)
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    return batch


def images(rows: int, side: int) -> Callable[..., Batch]:
    return lambda rng: {
        "images": torch.randn(rows, 3, side, side, generator=rng),
        "labels": torch.randint(100, (rows,), generator=rng),
    }


def llama() -> nn.Module:
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCAB, **sizes, **heads))


def wide_llama() -> nn.Module:
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32000, **sizes, **heads))


def bert() -> nn.Module:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    config = hf.BertConfig(vocab_size=VOCAB, num_attention_heads=6, **sizes)
    return hf.BertForSequenceClassification(config)


def mobilenet() -> nn.Module:
    return Classifier(torchvision.models.mobilenet_v3_large(num_classes=100, dropout=0.0))


JOBS = {
    "llama": Job(llama, text(4, 128, 128)),
    "llama-bf16": Job(llama, text(4, 128, 128), bf16=True),
    "llama-long": Job(llama, text(1, 2048, 2048), steps=6),
    "bert": Job(bert, text(8, 96, 96, classes=2), is_random=True),
    "mobilenet": Job(mobilenet, images(8, 128)),
    "unet": Job(UNet, images(4, 64)),
    "llama-ragged": Job(llama, text(4, 40, 128), steps=24),
    "llama-generate": Job(llama, text(1, 12, 40), steps=4, new_tokens=16),
}
# The others are so small that they would time only a GPU's launches.
GPU_JOBS = {
    "llama-wide": Job(wide_llama, text(8, 1024, 1024), bf16=True),
    "bert-base": Job(
        lambda: hf.BertForSequenceClassification(hf.BertConfig()),
        text(32, 512, 512, classes=2),
        bf16=True,
        is_random=True,
    ),
    "resnet50": Job(
        lambda: Classifier(torchvision.models.resnet50(num_classes=100)), images(64, 224), bf16=True
    ),
}
