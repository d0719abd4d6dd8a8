"""The jobs of library_jobs.py, as users train them, on xla and on CPU eager.

Both engines share one process, its cores and Lockstep's malloc settings, and take turns step by
step. Prints a JSON line a job.
`steady` is the median ratio of the later steps, and `whole` the ratio of all, compiles included.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import statistics
import time
import warnings
from collections.abc import Callable

import harness

harness.limit_threads()
os.environ.setdefault("PJRT_DEVICE", "CPU")

import torch  # noqa: E402
from library_jobs import GPU_JOBS, JOBS, Batch, Job  # noqa: E402
from torch import nn  # noqa: E402

import torch_xla  # noqa: E402
from torch_xla.debug import metrics  # noqa: E402


def stepper(
    job: Job, model: nn.Module, device: str, compiles: bool = False
) -> Callable[[Batch], float]:
    model = copy.deepcopy(model).to(device).train(not job.new_tokens)
    if compiles:
        model.forward = torch.compile(model.forward)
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


def measure(job: Job, reference: str, inductor: bool = False) -> harness.Result:
    torch.manual_seed(0)
    model, rng = job.model(), torch.Generator().manual_seed(1)
    steppers = {
        reference: stepper(job, model, reference, inductor),
        "xla": stepper(job, model, "xla"),
    }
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
    tolerance = 0 if job.new_tokens else harness.loss_tolerance(job.is_random, job.bf16)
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
    parser.add_argument(
        "jobs", nargs="*", help=f"default: {' '.join(JOBS)}; also {' '.join(GPU_JOBS)}"
    )
    parser.add_argument("--device", default="cpu", help="eager's")
    parser.add_argument("--inductor", action="store_true", help="in place of eager")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.pin(harness.allowed_cores(1)[0])
    for name in args.jobs or JOBS:
        result = measure((JOBS | GPU_JOBS)[name], args.device, args.inductor)
        print(json.dumps({"job": name, **result}), flush=True)


if __name__ == "__main__":
    main()
