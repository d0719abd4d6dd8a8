"""Compiles for an H100 what it would get, and reads the result: `make check-gpu-programs`.

This file is not named as a test, so that `make test` does not need the GPU's compiler.
"""

import collections
import contextlib
import functools
import re
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import scripts
import torch_xla
import torch_xla.core.xla_model as xm
from gpu_programs import steps
from torch_xla._preflight import compiler

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
pytestmark = pytest.mark.timeout(3000)


@pytest.fixture(scope="session")
def gpu():
    with compiler.for_card(steps.H100, compiler.default_folder()) as running:
        yield running


def compiled_step(gpu, function, *args, devices=1):
    found = steps.recorded(function, *args, devices=devices)
    assert not found.fallbacks
    (text,) = steps.last_step(found)
    return gpu.compile(text)


def entry_of(hlo):
    return hlo[hlo.index("\nENTRY ") :].splitlines()


def launches_of(hlo):
    return [x for x in entry_of(hlo) if re.search(r" (fusion|custom-call|copy|while|sort)\(", x)]


def library_calls(hlo):
    return collections.Counter(re.findall(r'custom_call_target="([^"]+)"', hlo))


@pytest.mark.parametrize(("length", "most_megabytes"), [(1024, 52), (4096, 208)])
@pytest.mark.parametrize(
    "kind", ["causal", "float16", "grouped", "padded", "masked", "each masked"]
)
def test_attention_in_16_bits_is_cudnns(gpu, length, most_megabytes, kind):
    options = {
        "float16": {"dtype": torch.float16},
        "grouped": {"key_heads": 4},
        "padded": {"mask": (8, 1, 1, length)},
        "masked": {"mask": (length, length)},
        "each masked": {"mask": (8, 1, length, length)},
    }.get(kind, {})
    result = compiled_step(gpu, functools.partial(steps.attention, length, **options))
    print(f"{result.temporaries / 1e6:.0f} MB of temporaries")
    assert sum("fmha" in name for name in library_calls(result.hlo)) == 2
    assert result.temporaries <= 1e6 * most_megabytes


def test_a_mask_for_each_head_is_not_repeated_for_the_whole_batch(gpu):
    result = compiled_step(gpu, functools.partial(steps.attention, 2048, mask=(1, 12, 2048, 2048)))
    print(f"{result.temporaries / 1e6:.0f} MB of temporaries")
    assert sum("fmha" in name for name in library_calls(result.hlo)) == 2
    assert result.temporaries < 8 * 12 * 2048**2


@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"dtype": torch.float32}], ids=str)
def test_other_attention_is_a_loop_that_holds_no_square(gpu, options):
    result = compiled_step(gpu, functools.partial(steps.attention, 4096, **options))
    print(f"{result.temporaries / 1e6:.0f} MB of temporaries")
    assert "4096,4096" not in result.hlo
    assert result.hlo.count('"known_trip_count":{"n":"32"}') == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_convolutions_under_autocast_are_cudnns_in_16_bits(gpu, dtype):
    hlo = compiled_step(gpu, steps.train, steps.convnet, dtype).hlo
    calls = re.findall(r'= \((\w+)\[.*custom_call_target="__cudnn\$conv(\w+)"', hlo)
    print(collections.Counter(calls))
    assert [kind for kind, _ in calls] == ["bf16" if dtype == torch.bfloat16 else "f16"] * 14
    # XLA gives the two with groups to the forward call, whatever their form.
    assert sum(name == "BackwardInput" for _, name in calls) == 2


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_products_under_autocast_take_16_bits(gpu, dropout):
    problem = functools.partial(steps.gpt, dropout=dropout)
    hlo = compiled_step(gpu, steps.train, problem, torch.bfloat16).hlo
    results = re.findall(r"(%[\w.-]+) = (\(.*?\)|\S+) ", hlo)
    types = {name: re.findall(r"(\w+)\[", shapes) for name, shapes in results}
    calls = re.findall(r" (?:dot|custom-call)\(([^,]+), ([^,)]+).*(?:contracting|gemm)", hlo)
    assert len(calls) >= 20
    factors = (each.partition("#") for pair in calls for each in pair)
    assert {types[name][int(index or 0)] for name, _, index in factors} == {"bf16"}


def test_cublas_writes_16_bits_and_adds_the_bias(gpu):
    hlo = compiled_step(gpu, steps.train, steps.gpt, torch.bfloat16).hlo
    assert set(re.findall(r'= \((\w+)\[.*custom_call_target="__cublas', hlo)) == {"bf16"}
    assert hlo.count('"epilogue":"BIAS"') == 9


def test_no_launch_of_a_deep_model_unpacks_a_scalar(gpu):
    hlo = compiled_step(gpu, steps.train, functools.partial(steps.gpt, 12), torch.bfloat16).hlo
    launches = launches_of(hlo)
    (packed,) = re.findall(r"(%[\w.-]+) = u64\[\d+\]\S* parameter", "\n".join(entry_of(hlo)))
    unpacking = [x for x in launches if re.search(rf"fusion\({packed}\)", x)]
    tiny = [x for x in launches if re.search(r"= \(?\w+\[1?\]", x)]
    print(len(launches), "launches;", len(unpacking), "take only scalars;", len(tiny), "give one")
    assert not unpacking
    assert len(tiny) <= 4


def test_the_gathers_of_fsdp_overlap_its_compute(gpu):
    problem = functools.partial(steps.gpt, 6, 512)
    result = compiled_step(gpu, steps.train, problem, torch.bfloat16, steps.in_fsdp, devices=8)
    entry = "\n".join(entry_of(result.hlo))
    kinds = {"all-gather-start": "(", "all-gather-done": ")", "all-gather": "()"}
    found = re.findall(rf"(?m)^ *%({'|'.join(kinds)})|__cublas", entry)
    order = "".join(kinds.get(each, "p") for each in found)
    print(order)
    # The root's and the first layer's gathers have nothing to overlap.
    assert order.partition("p")[0].count(")") <= 2
    assert len(re.findall(r"\(p+\)", order)) >= 8


@pytest.mark.parametrize("wrap", [steps.in_ddp, steps.as_it_is])
def test_a_data_parallel_step_is_one_program(gpu, wrap):
    hlo = compiled_step(gpu, steps.train, steps.gpt, torch.bfloat16, wrap, devices=8).hlo
    assert "all-reduce" in hlo
    assert not re.search(r"= \(?[su]64\S* all-reduce", hlo)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_a_recurrent_layer_does_not_grow_with_its_length(gpu, kind):
    sizes = []
    for length in (16, 1024):
        found = steps.recorded(steps.train, functools.partial(steps.recurrent, kind, length))
        start = time.monotonic()
        hlo = gpu.compile(*steps.last_step(found)).hlo
        print(f"{length} steps compile in {time.monotonic() - start:.1f} s")
        assert hlo.count(f'"known_trip_count":{{"n":"{length}"}}') == 2
        sizes.append(hlo.count("\n"))
    assert sizes[1] < 1.5 * sizes[0]


def _sort():
    kept = torch.empty(1 << 20).to("xla").sort()
    torch_xla.sync()
    return kept


def test_floats_are_sorted_by_radix(gpu):
    assert any("cub" in name.lower() for name in library_calls(compiled_step(gpu, _sort).hlo))


def _quotients_and_roots():
    x, y = torch.empty(2, 1024, 1024).to("xla")
    kept = [x / y, x.reciprocal(), x.sqrt(), x.half().sqrt(), x.bfloat16() / y.bfloat16()]
    kept += x @ y / 3, x / x.amax(1, keepdim=True), y.softmax(1)
    torch_xla.sync()
    return kept


def test_quotients_and_roots_round_to_the_nearest(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_COMPILER_OPTIONS", '{"xla_dump_emitter_re": ".*"}')
    with compiler.for_card(steps.H100, compiler.default_folder()) as gpu:
        ptx = compiled_step(gpu, _quotients_and_roots).ptx
    found = set(re.findall(r"\b(div|rcp|sqrt)\.(\w+)\.", ptx))
    assert {("div", "rn"), ("sqrt", "rn")} <= found
    assert {rounding for _, rounding in found} == {"rn"}


@pytest.mark.parametrize(("rows", "status"), [(16, 0), (3_000_000, 1)])
def test_preflight_weighs_a_step_against_the_card(tmp_path, rows, status):
    source = f"""
        from torch import nn
        model = nn.Sequential(nn.Linear(8, 8192), nn.Tanh(), nn.Linear(8192, 8)).to("xla")
        for _ in range(100):
            model(torch.ones({rows}, 8).to("xla")).square().sum().backward()
            torch_xla.sync()
    """
    ending, output = scripts.run("-m", "torch_xla.preflight", scripts.write(tmp_path, source))
    assert (ending, "DOES NOT FIT" in output) == (status, bool(status))
    assert "Compiles: yes" in output


SHARDED = """
    from gpu_programs import steps
    import torch_xla.distributed.spmd as xs
    from torch_xla.experimental.scan_layers import scan_layers
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

    xr.use_spmd()
    xs.set_global_mesh(mesh := xs.get_1d_mesh("fsdp"))
    with torch.device("xla"):
        layers = torch.nn.Sequential(*(steps.Block(4096, 0.0) for _ in range(32)))
    model = SpmdFullyShardedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        x = xs.mark_sharding(torch.randn(8, 1024, 4096, device="xla"), mesh, ("fsdp", None, None))
        optimizer.zero_grad()
        with torch.autocast("xla", torch.bfloat16):
            (scan_layers(layers, x) if sys.argv[1] == "scanned" else model(x)).sum().backward()
        optimizer.step()
        torch_xla.sync()
"""


@pytest.mark.parametrize("form", ["unrolled", "scanned"])
def test_a_model_of_six_billion_weights_fits_eight_cards(tmp_path, form):
    """With its gradients and AdamW's state it takes 103 GB."""
    script = scripts.write(tmp_path, SHARDED)
    arguments = "-m", "torch_xla.preflight", "--devices=8", script, form
    with scripts.Script(*arguments, PYTHONPATH=Path(__file__).parents[1]) as preflight:
        status, output = preflight.finish(2000), preflight.output
    assert status == 0
    assert 103 / 8 < float(re.search(r"Peak device memory: (\S+) GB", output)[1]) < 45
    assert re.search("Collectives in a step: .*all_gather", output)


def _workload(name):
    from workloads import WORKLOADS

    dist.init_process_group("xla", init_method="xla://")
    workload = WORKLOADS[name]
    model = workload.model().to("xla")
    update, replicated = workload.updater(model), torch.nn.parallel.DistributedDataParallel(model)
    for batch in workload.batches(0, 2)[:3]:
        model.zero_grad()
        replicated(*(each.to("xla") for each in batch)).backward()
        update()
        torch_xla.sync()


def _library_job(name):
    import dataclasses

    import library_models

    job = library_models.JOBS[name]
    job = dataclasses.replace(job, new_tokens=min(job.new_tokens, 2))
    step = library_models.stepper(job, job.model(), "xla")
    for _ in range(1 if job.new_tokens else 2):
        step(job.batch(torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("name", ["mlp", "gpt", "resnet", "moco"])
def test_a_workload_on_two_gpus(gpu, name):
    found = steps.recorded(_workload, name, devices=2)
    assert not found.fallbacks
    for text in steps.last_step(found):
        print(len(launches_of(gpu.compile(text).hlo)), "launches")


@pytest.mark.parametrize(
    "name",
    ["llama", "llama-bf16", "llama-long", "bert", "mobilenet", "llama-ragged", "llama-generate"],
)
def test_a_library_job(gpu, name):
    found = steps.recorded(_library_job, name)
    assert not found.fallbacks
    for text in set(steps.last_step(found)):
        print(len(launches_of(gpu.compile(text).hlo)), "launches")


def _every_collective():
    dist.init_process_group("xla", init_method="xla://")
    pair, ops = dist.new_group([0, 2]), dist.ReduceOp
    for name in "float32 bfloat16 float16 float64 int64 int32 uint8 bool complex64".split():  # noqa: SIM905
        x = torch.ones(4, 6, dtype=getattr(torch, name)).to("xla")
        reductions = [ops.SUM] + [ops.MAX, ops.PRODUCT] * (not x.is_complex())
        reductions += [ops.AVG] if x.is_floating_point() else [ops.BXOR] * (not x.is_complex())
        results = [x.clone() for _ in range(len(reductions) + 2)]
        for op, result in zip(reductions, results, strict=False):
            dist.all_reduce(result, op)
        dist.broadcast(results[-1], 1)
        dist.all_to_all_single(results[-2], x)
        results += [xm.all_gather(x), xm.reduce_scatter("sum", x, 1, 0, 4)]
        results.append(xm.collective_permute(x, [[0, 1], [1, 0]]))
        torch_xla.sync()
    x = torch.ones(3).to("xla")
    dist.all_reduce(x, group=pair)
    dist.send(x, 1)
    dist.recv(x, 3)
    dist.barrier()
    xm.rendezvous("tag", b"payload")


def test_every_native_collective(gpu):
    programs = steps.recorded(_every_collective, devices=4).programs.values()
    hlo = "".join(gpu.compile(each.stablehlo).hlo for each in programs)
    print(len(programs), "programs")
    for name in ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"):
        assert name in hlo


def _record_ops(dtype):
    from opinfo import checks

    warnings.simplefilter("ignore")
    for name in checks.OPS:
        has_gradient = checks.OPS[name].supports_autograd and dtype in (
            torch.float32,
            torch.bfloat16,
        )
        with contextlib.suppress(Exception):
            for sample in checks.samples_of(checks.OPS[name], dtype, 2, requires_grad=has_gradient):
                args, kwargs = checks.arguments_of(checks.OPS[name], sample, "xla")
                results = checks.tree_leaves(checks.OPS[name](*args, **kwargs))
                outputs = [x for x in results if torch.is_tensor(x) and x.requires_grad]
                torch.autograd.backward(outputs, [x.detach() for x in outputs])
                torch_xla.sync()


def features_of(stablehlo):
    """Each kind of op with its element types, and the attributes of those that go to libraries."""
    found = set()
    for op, rest in re.findall(r'"(?:stablehlo|chlo)\.(\w+)"(.*)', stablehlo):
        types = re.sub(r"[1-9]\d*x", "", rest.rpartition(" : (")[2])
        settings = re.sub(r"%\d+|tensor<[^>]*>", "", rest) if op in ("convolution", "fft") else ""
        found.add((op, types, settings))
    return found


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.bfloat16,
        torch.float16,
        torch.float64,
        torch.int64,
        torch.uint8,
        torch.bool,
        torch.complex64,
    ],
    ids=str,
)
def test_the_op_database(gpu, dtype):
    programs = steps.recorded(_record_ops, dtype).programs.values()
    seen, refusals, count = set(), [], 0
    for text in sorted((each.stablehlo for each in programs), key=len):
        if (features := features_of(text)) <= seen and "stablehlo.while" not in text:
            continue
        seen, count = seen | features, count + 1
        try:
            gpu.compile(text)
        except compiler.CompileError as error:
            refusals.append(f"{error}\n{text}")
    print(count, "of", len(programs), "programs, for", len(seen), "kinds of op")
    assert count > 30
    assert not refusals
