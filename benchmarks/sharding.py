"""Sharded training and loops, each as a ratio in the same run. Prints a JSON line for each.

`fsdp`: a Llama's step under FSDPv2 on two devices, against PyTorch's FSDP2 on two gloo ranks.
`scan`: the compile of a step under `scan_layers`, of 32 layers against 4.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import harness

harness.limit_threads()
os.environ.update(PJRT_DEVICE="CPU", USE_HUB_KERNELS="NO", HF_HUB_OFFLINE="1")

import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402

DEVICES, ROWS, LENGTH, WORDS, TURNS = 2, 8, 128, 8192, 3


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4}
    config = LlamaConfig(vocab_size=WORDS, num_attention_heads=6, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def time_training(
    model: nn.Module, place: Callable[[Tensor], Tensor], end: Callable[[], None]
) -> harness.Result:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def step(number: int) -> float:
        generator = torch.Generator().manual_seed(number)
        tokens = place(torch.randint(WORDS, (ROWS, LENGTH), generator=generator))
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        end()
        return loss.item()

    return harness.time_steps(step, 10)


def on_gloo(rank: int) -> harness.Result:
    from torch.distributed.fsdp import fully_shard

    model, mesh = llama(), torch.distributed.init_device_mesh("cpu", (DEVICES,))
    for each in (*model.model.layers, model):
        fully_shard(each, mesh=mesh)
    return time_training(model, lambda tokens: tokens.chunk(DEVICES)[rank], lambda: None)


def on_xla() -> harness.Result:
    os.environ.update(XLA_USE_SPMD="1", CPU_NUM_DEVICES=str(DEVICES))
    import torch_xla
    import torch_xla.distributed.spmd as xs
    from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
        SpmdFullyShardedDataParallel,
    )

    model, mesh = llama(), xs.get_1d_mesh("fsdp")
    layer = {type(model.model.layers[0])}
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls=layer)
    model = SpmdFullyShardedDataParallel(model, mesh, auto_wrap_policy=policy)
    rows = xs.ShardingSpec(mesh, ("fsdp", None))
    return time_training(model, lambda tokens: rows.upload(tokens, "xla"), torch_xla.sync)


def compile_seconds(depth: int, is_scanned: bool) -> harness.Result:
    os.environ["LOCKSTEP_COMPILE"] = "always"
    import torch_xla
    from torch_xla.debug import metrics
    from torch_xla.experimental.scan_layers import scan_layers

    make = functools.partial(nn.TransformerEncoderLayer, 256, 4, 1024, 0.0, batch_first=True)
    layers = nn.Sequential(*(make() for _ in range(depth))).to("xla")
    optimizer, x = torch.optim.AdamW(layers.parameters()), torch.randn(4, 64, 256).to("xla")
    start = time.perf_counter()
    (scan_layers(layers, x) if is_scanned else layers(x)).square().mean().backward()
    optimizer.step()
    torch_xla.sync(wait=True)
    first_step = time.perf_counter() - start
    return {"seconds": metrics.metric_data("CompileTime")[1] / 1e9, "first_step": first_step}


PARTS: dict[str, Callable[[], harness.Result]] = {
    "gloo": lambda: harness.run_ranks(on_gloo, DEVICES, xla=False)[0],
    "xla": on_xla,
    "scanned 4": lambda: compile_seconds(4, True),
    "scanned 32": lambda: compile_seconds(32, True),
    "unrolled 32": lambda: compile_seconds(32, False),
}


def in_turns(names: list[str], key: str) -> dict[str, float]:
    """The median of each part, each run in a process of its own."""

    def run(name: str) -> float:
        printed = subprocess.check_output([sys.executable, __file__, "--part", name], text=True)
        return json.loads(printed.splitlines()[-1])[key]

    turns = [[run(name) for name in names] for _ in range(TURNS)]
    return dict(zip(names, map(statistics.median, zip(*turns, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["fsdp", "scan"])
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        print(json.dumps(PARTS[args.part]()))
        return
    if args.only != "scan":
        ms = in_turns(["xla", "gloo"], "step_ms")
        print(json.dumps({"fsdp": ms, "ratio": round(ms["xla"] / ms["gloo"], 2)}))
    if args.only != "fsdp":
        s = in_turns(["scanned 4", "scanned 32", "unrolled 32"], "seconds")
        print(json.dumps({"scan": s, "ratio": round(s["scanned 32"] / s["scanned 4"], 2)}))


if __name__ == "__main__":
    main()
