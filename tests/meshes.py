"""Runs a test in a process of its own, in SPMD mode."""

import functools
import importlib
import random

import pytest
import torch

import ranks
import scripts
import torch_xla
import torch_xla.distributed.spmd as xs


def _call(module, name, arguments):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from None


def in_spmd_mode(test):
    """An argument called `kernels` sets LOCKSTEP_HOST_KERNELS, and `devices` is 4 by default."""

    @functools.wraps(test)
    def run(**arguments):
        variables = {"XLA_USE_SPMD": 1, "LOCKSTEP_HOST_KERNELS": arguments.get("kernels", 1)}
        call = _call, test.__module__, test.__name__, arguments
        devices = arguments.get("devices", 4)
        ranks.in_process(*call, devices=devices, **variables, **scripts.QUICK_COMPILES)

    return run


def mesh(order=range(4), **axes):
    return xs.Mesh(order, tuple(axes.values()), tuple(axes))


def sharded(tensor, grid, *spec):
    return xs.mark_sharding(tensor.to("xla"), grid, spec).global_tensor


def shard_at_random(tensor, seed):
    count = torch_xla.runtime.global_runtime_device_count()
    axes = (2, 2, count // 4) if count % 8 == 0 else (2, count // 2)
    spec, draw = [[] for _ in tensor.shape], random.Random(seed)
    for axis in draw.sample(range(len(axes)), len(axes)):
        draw.choice([*spec, *spec, []]).append(axis)
    xs.mark_sharding(tensor, xs.Mesh(range(count), axes), spec)


def shard_shapes(tensor):
    return {tuple(each.data.shape) for each in xs.wrap_as_sharded_tensor(tensor).local_shards}


def llama(layers=2):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return LlamaForCausalLM(config)
