"""Trains a small Llama with its batch split one way over a mesh, and its weights the other.

CPU_NUM_DEVICES=4 python examples/sharded.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader

STEPS, ROWS, LENGTH, WORDS = 30, 16, 16, 64


def counting_rows(step: int) -> torch.Tensor:
    """Each row counts up from a random word."""
    starts = torch.randint(WORDS, (ROWS, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(LENGTH)) % WORDS


def main() -> None:
    xr.use_spmd()
    devices = xr.global_runtime_device_count()
    ways = 2 if devices % 2 == 0 else 1
    mesh = xs.Mesh(range(devices), (devices // ways, ways), ("data", "tensor"))

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=WORDS, num_attention_heads=4, **sizes)
    # Nothing is computed before the marks, so each device only ever makes its own shards.
    with torch.device("xla"):
        model = LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        # These two sum over what the projections before them have split.
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            xs.mark_sharding(weight, mesh, (None, "tensor"))
        elif name.endswith("proj.weight"):
            xs.mark_sharding(weight, mesh, ("tensor", None))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        return loss

    by_rows = xs.ShardingSpec(mesh, ("data", None))
    for tokens in MpDeviceLoader(map(counting_rows, range(STEPS)), "xla", input_sharding=by_rows):
        loss = step(tokens)
    with torch_xla.explain():
        loss = step(tokens)
    print(f"loss on {mesh!r}: {loss.item():.3f}")


if __name__ == "__main__":
    main()
