"""One training step of published models, against CPU eager in float32 and float64.

`make models` runs it; the language and speech checkpoints come from the Hugging Face hub. Dropout
is off, since the device draws other numbers than the CPU. A difference that vanishes when the
device too computes in float64 is rounding, and one that stays is a fault.
"""

import argparse
import copy
import sys
from unittest import mock

import torch
import torchvision
import transformers
from torch.utils._pytree import tree_map_only

import torch_xla
from models import randn
from torch_xla.debug import metrics


class Classifier(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, images, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.net(images), labels)}


def vision(name, **options):
    net = torchvision.models.get_model(name, **options)
    if name.startswith("vit"):  # Its head starts at zero, which would leave no gradient to compare.
        torch.nn.init.normal_(net.heads.head.weight, std=0.02)
    return Classifier(net).train(), {"images": randn(4, 3, 224, 224), "labels": torch.arange(4)}


def language(kind, name):
    tokens = torch.randint(1000, 20000, (2, 24))
    mask = (torch.arange(24) < torch.tensor([[24], [17]])).long()
    labels = tokens.masked_fill(mask == 0, -100)
    model = getattr(transformers, kind).from_pretrained(name).eval()
    return model, {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def speech(name):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    return model, {"input_features": randn(1, 80, 3000), "labels": torch.randint(20000, (1, 12))}


MODELS = {
    "ResNet-50": lambda: vision("resnet50"),
    "MobileNetV3": lambda: vision("mobilenet_v3_large", dropout=0.0),
    "ViT": lambda: vision("vit_b_32"),
    "BERT": lambda: language("BertForMaskedLM", "google-bert/bert-base-uncased"),
    "GPT-2": lambda: language("GPT2LMHeadModel", "openai-community/gpt2"),
    "T5": lambda: language("T5ForConditionalGeneration", "google-t5/t5-small"),
    "Whisper": lambda: speech("openai/whisper-tiny"),
}


def step(model, inputs, device, dtype):
    """The loss, the first layer's gradient, and all gradients as one vector."""
    model = copy.deepcopy(model).to(device, dtype)
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), inputs
    )
    # transformers narrows the logits of any model, and eager's float32 softmax is off by 3e-5.
    with mock.patch.object(torch.Tensor, "float", lambda x: x.to(dtype)):
        loss = model(**inputs)["loss"]
    loss.backward()
    torch_xla.sync()
    grads = [each.grad.cpu().flatten() for each in model.parameters() if each.grad is not None]
    return loss.detach().cpu(), grads[0], torch.cat(grads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    print("Relative error against eager in float64. For float32, Lockstep's / eager's.\n")
    print("| Model | Loss | First gradient | All gradients | The same in float64 | Fallbacks |")
    print("|---" * 6 + "|")
    failures = 0
    for name in parser.parse_args().names:
        torch.manual_seed(0)
        model, inputs = MODELS[name]()
        metrics.clear_counters()
        truth = step(model, inputs, "cpu", torch.float64)
        ours, eager, wide = (
            [
                float((x - y).norm() / y.norm())
                for x, y in zip(step(model, inputs, *way), truth, strict=True)
            ]
            for way in (("xla", torch.float32), ("cpu", torch.float32), ("xla", torch.float64))
        )
        fallbacks, pairs = metrics.executed_fallback_ops(), list(zip(ours, eager, strict=True))
        # T5 normalises in float32, whatever its dtype.
        is_right = max(wide) < 1e-5 and all(a <= max(2 * b, 1e-3) for a, b in pairs)
        failures += bool(fallbacks) or not is_right
        cells = [name, *(f"{a:.1e} / {b:.1e}" for a, b in pairs), f"{wide[-1]:.1e}"]
        print(f"| {' | '.join(cells)} | {', '.join(fallbacks) or 'none'} |", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
