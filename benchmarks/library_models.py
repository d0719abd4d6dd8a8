"""Architectures from transformers and torchvision, as users train them, on xla and on CPU eager.

Both engines share one process and its cores, and take turns step by step. Prints a JSON line a job.
`steady` is the median ratio of the later steps, and `whole` the ratio of all, compiles included.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import os
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import harness

harness.limit_threads()
os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ.update(USE_HUB_KERNELS="NO", HF_HUB_OFFLINE="1")

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
import torchvision  # noqa: E402
import transformers as hf  # noqa: E402
from torch import Tensor, nn  # noqa: E402

import torch_xla  # noqa: E402
from torch_xla.debug import metrics  # noqa: E402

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


def stepper(job: Job, model: nn.Module, device: str) -> Callable[[Batch], float]:
    model = copy.deepcopy(model).to(device).train(not job.new_tokens)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def generate(batch: Batch) -> float:
        prompt = batch["input_ids"].to(device)
        count = {"min_new_tokens": job.new_tokens, "max_new_tokens": job.new_tokens}
        return float(model.generate(prompt, do_sample=False, pad_token_id=0, **count).cpu().sum())

    def train(batch: Batch) -> float:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=job.bf16):
            loss = model(**{name: value.to(device) for name, value in batch.items()})["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if device == "xla":
            torch_xla.sync(wait=True)
        return loss.item()

    return generate if job.new_tokens else train


def measure(job: Job, reference: str) -> harness.Result:
    torch.manual_seed(0)
    model, rng = job.model(), torch.Generator().manual_seed(1)
    steppers = {device: stepper(job, model, device) for device in (reference, "xla")}
    seconds: dict[str, list[float]] = {device: [] for device in steppers}
    values: dict[str, list[float]] = {device: [] for device in steppers}
    metrics.clear_all()
    for _ in range(job.steps):
        batch = job.batch(rng)
        for device, step in steppers.items():
            start = time.perf_counter()
            values[device].append(step(batch))
            seconds[device].append(time.perf_counter() - start)
    eager, xla = seconds[reference], seconds["xla"]
    later = range(job.steps // 3, job.steps)
    tolerance = 0 if job.new_tokens else 0.3 if job.is_random else 3e-2 if job.bf16 else 5e-3
    first = zip(values[reference][:3], values["xla"][:3], strict=True)
    return {
        "steady": round(statistics.median(xla[i] / eager[i] for i in later), 2),
        "whole": round(sum(xla) / sum(eager), 2),
        "eager_ms": round(1e3 * statistics.median(eager[i] for i in later), 1),
        "first_step_s": round(xla[0], 1),
        "first_step_ratio": round(xla[0] / eager[0], 2),
        "compiles": (metrics.metric_data("CompileTime") or (0,))[0],
        "fallbacks": metrics.executed_fallback_ops(),
        "right": all(abs(a - b) <= tolerance * abs(a) for a, b in first),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"default: {' '.join(JOBS)}")
    parser.add_argument("--device", default="cpu", help="eager's")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    harness.pin(harness.allowed_cores(1)[0])
    for name in args.jobs or JOBS:
        print(json.dumps({"job": name, **measure(JOBS[name], args.device)}), flush=True)


if __name__ == "__main__":
    main()
