"""The evaluator against the compiler and eager, and the choice between the two."""

import json
import os
import signal

import pytest
import torch
from torch import nn

import ranks
import scripts
import torch_xla
from cpu import random_graphs
from models import assert_close, loss_of, mlp, on_cpu, randn, seeded
from torch_xla.debug import metrics


def in_tier(tier, function, *args):
    return ranks.run(_with_variable, 1, tier, function, args, group=False)[0]


def _with_variable(rank, tier, function, args):
    os.environ["LOCKSTEP_COMPILE"] = tier
    result = function(*args)
    assert (metrics.counter_value("EvaluatedPrograms") is None) == (tier == "always")
    return result


def test_random_graphs_give_eagers_results(no_fallback):
    seeds = range(400)
    assert_close(random_graphs.results(seeds, "xla"), random_graphs.results(seeds, "cpu"), 1e-4)


def test_both_tiers_agree_on_random_graphs():
    arguments = random_graphs.results, range(1000, 1040), "xla", True
    assert_close(in_tier("never", *arguments), in_tier("always", *arguments), 1e-4)


def draws():
    torch.manual_seed(3)
    like = torch.ones(37, 129, device="xla")
    integers = torch.randint(1 << 30, (999,), device="xla"), torch.randperm(300, device="xla")
    return on_cpu([torch.rand_like(like), nn.functional.dropout(like.T), *integers])


def test_both_tiers_draw_the_same_bits():
    assert_close(in_tier("never", draws), in_tier("always", draws), 0)


def results_however_they_are_cut_and_shared():
    seeds = range(2000, 2200)
    whole = random_graphs.results(seeds, "xla", True)
    with torch_xla.experimental.eager_mode_context(True):
        assert_close(random_graphs.results(seeds, "xla", True), whole, 0)
    torch.set_num_threads(3)
    for shared, alone in zip(random_graphs.results(seeds, "xla", True), whole, strict=True):
        if alone[0].dtype == torch.float32:  # The other products are ATen's.
            assert_close(shared, alone, 0)


def test_evaluated_bits_depend_on_no_cut_and_no_thread():
    in_tier("never", results_however_they_are_cut_and_shared)


def long_program_on(threads):
    """The threads stay together between its steps of ATen's, which are the pooling and the sort."""
    torch.set_num_threads(threads)
    layers = nn.Conv2d(3, 48, 3), nn.BatchNorm2d(48), nn.Hardswish(), nn.AvgPool2d(2)
    model = seeded(nn.Sequential(*layers, nn.Conv2d(48, 48, 5, groups=48), nn.Conv2d(48, 70, 1)))
    output = model.to("xla")(randn(9, 3, 70, 70).to("xla")).sort().values
    (output.tanh() / 2).erfinv().square().mean().backward()
    torch_xla.sync()
    return on_cpu([output, *(each.grad for each in model.parameters())])


def test_a_long_program_gives_the_same_bits_on_any_threads():
    assert_close(*(in_tier("never", long_program_on, threads) for threads in (3, 1)), 0)


def convolutions_on(threads):
    """A depthwise one, one in narrow groups, one in Winograd's way, and one to few channels."""
    torch.set_num_threads(threads)
    results = []
    for outputs, groups in [(132, 132), (132, 33), (70, 1), (3, 1)]:
        layer = seeded(nn.Conv2d(132, outputs, 3, padding=(1, 3), groups=groups)).to("xla")
        image = randn(2, 132, 31, 22).to("xla").requires_grad_()
        output = layer(image)
        results += [output, *torch.autograd.grad(output.square().sum(), (image, layer.weight))]
    return on_cpu(results)


def test_convolutions_give_the_same_bits_on_any_threads():
    assert_close(*(in_tier("never", convolutions_on, threads) for threads in (3, 1)), 0)


def nans_of_grouped_convolutions(device):
    """XLA's own code for the CPU would spread them over the weight's gradient."""
    found = []
    for width in (4, 8):
        image = randn(2, 5 * width, 6, 6)
        image[0, width + 1] = torch.nan
        leaves = [x.to(device).requires_grad_() for x in (image, randn(5 * width, width, 3, 3))]
        output = nn.functional.conv2d(*leaves, groups=5)
        found += output, *torch.autograd.grad(output, leaves, output.detach())
    return on_cpu([x.isnan() for x in found])


@pytest.mark.parametrize("tier", ["never", "always"])
def test_a_nan_stays_in_its_group(tier):
    got = in_tier(tier, nans_of_grouped_convolutions, "xla")
    assert_close(got, nans_of_grouped_convolutions("cpu"), 0)


def many_indices_on(device, threads):
    """More than the evaluator looks up at once, so that it cuts rows. All sums are exact."""
    torch.set_num_threads(threads)
    chance, results = torch.Generator().manual_seed(0), []

    def whole(below, *sizes):
        return torch.randint(below, sizes, generator=chance).to(device)

    for dim, sizes in [(0, (50, 3)), (1, (3, 50)), (1, (2, 50, 3))]:
        x, places = whole(9, *sizes).float(), whole(50, 200_003)
        picked = x.index_select(dim, places)
        distinct = torch.randperm(200_003, generator=chance).to(device)
        results += picked, x.index_add(dim, places, picked)
        results.append(picked.index_copy(dim, distinct, picked + 1))
    x = whole(9, 7, 211, 157).float()
    for dim, size in enumerate(x.shape):
        for places in (whole(size, 157, 211, 7).permute(2, 1, 0), whole(size, 211, 1).expand_as(x)):
            results += x.gather(dim, places), x.scatter_add(dim, places, x)
    return on_cpu(results)


@pytest.mark.parametrize("threads", [1, 3])
def test_gathers_and_scatters_at_many_indices(threads):
    got = in_tier("never", many_indices_on, "xla", threads)
    assert_close(got, many_indices_on("cpu", torch.get_num_threads()), 0)


def train_with_one_rank_looking(rank):
    model = mlp().to("xla")
    wrapped = nn.parallel.DistributedDataParallel(model)
    average = [each.detach().clone() for each in model.parameters()]
    optimizer = torch.optim.RMSprop(model.parameters(), weight_decay=0.01, momentum=0.9)
    for step in range(6):
        optimizer.zero_grad()
        loss_of(wrapped, step, rank, size=8 + rank * step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if rank == 0:
            print([each.grad.abs().max().item() for each in model.parameters()])
        optimizer.step()
        for mean, each in zip(average, model.parameters(), strict=True):
            mean.mul_(0.9).add_(each.detach(), alpha=0.1)
        torch_xla.sync()
    return on_cpu([*model.parameters(), *average])


def test_replicas_stay_equal_when_one_reads_its_gradients():
    assert_close(*ranks.run(train_with_one_rank_looking, 2), 0)


def heavy_step(x, rolls=True):
    """Its formula is so long that compiled code would beat the evaluator's chain."""
    for _ in range(3):
        x = x.tanh() * 0.75 + x * 0.25 + 0.01
    return x.roll(1, 0) if rolls else x


def run_until_compiled(is_deterministic, most_steps):
    """Returns the last value, and how many steps were evaluated."""
    os.environ["XLA_PERSISTENT_CACHE_PATH"] = ""
    torch.use_deterministic_algorithms(is_deterministic)
    x = randn(1024, 2048).to("xla")
    for step in range(most_steps):
        x = heavy_step(x)
        torch_xla.sync(wait=True)
        if metrics.counter_value("EvaluatedPrograms") < step - 2:
            break
    assert metrics.metric_data("CompileTime")[0] == metrics.counter_value("UncachedCompile") == 1
    return x.cpu(), step + 1, metrics.counter_value("EvaluatedPrograms")


def test_a_program_that_repeats_is_compiled_at_the_same_step_in_every_run():
    first, second = (in_tier("auto", run_until_compiled, False, 2000) for _ in range(2))
    x, steps, evaluated = first
    assert 10 < evaluated == steps - 4
    assert_close(first, second, 0)
    expected = randn(1024, 2048)
    for _ in range(steps):
        expected = heavy_step(expected)
    assert_close(x, expected, 1e-4)
    for tier, is_deterministic in ("never", False), ("auto", True):
        assert in_tier(tier, run_until_compiled, is_deterministic, steps)[1:] == (steps, steps)


# Each is `heavy_step` with something that makes XLA's code slower than the evaluator.
SLOWER_COMPILED = {
    "read twice": lambda x: (y := heavy_step(x, rolls=False)) - y.roll(1, 1),
    "reversed": lambda x: heavy_step(x, rolls=False).flip(1),
    "sine": lambda x: heavy_step(x.sin()),
    "bfloat16": lambda x: heavy_step(x.bfloat16()),
}


def are_all_runs_evaluated(name, steps):
    x = randn(1024, 2048).to("xla")
    for _ in range(steps):
        x = SLOWER_COMPILED[name](x)
        torch_xla.sync(wait=True)
    return metrics.counter_value("EvaluatedPrograms") == steps


@pytest.mark.parametrize("name", SLOWER_COMPILED)
def test_a_program_that_a_compile_would_slow_stays_evaluated(name):
    assert in_tier("auto", are_all_runs_evaluated, name, 400)


SHAPES = """
import warnings
warnings.simplefilter("ignore")
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6))).to("xla")
for step in range(6001):
    model(torch.ones(1 + step % 77, 1 + step // 77, 8).to("xla")).sum().backward()
    torch_xla.sync(wait=True)
    if step in (3000, 6000):
        print(len(open("/proc/self/maps").readlines()), xm.get_memory_info()["bytes_used"] >> 20)
"""


def test_a_shape_for_each_step_takes_no_more_and_more(tmp_path):
    status, output = scripts.run(scripts.write(tmp_path, SHAPES))
    assert status == 0
    mappings, megabytes, later_mappings, later_megabytes = map(int, output.split())
    assert later_mappings - mappings < 20
    assert later_megabytes - megabytes < 30


def test_the_warning_and_explain_count_programs_that_were_only_evaluated():
    before = metrics.counter_value("EvaluatedPrograms") or 0
    with pytest.warns(torch_xla.PerformanceWarning), torch_xla.explain(quiet=True) as report:  # noqa: PT031
        for size in range(701, 711):
            randn(size).to("xla").sum().item()
    assert len(report.compiles) == 10
    assert metrics.counter_value("EvaluatedPrograms") - before == 10


# Its compile takes minutes.
ENDLESS_COMPILE = """
x = torch.ones(40, 50).to("xla")
with torch_xla.step():
    parts = [x[: 1 + i % 40, : 1 + i // 40].sin().amax(0).exp().sum() for i in range(2000)]
    parts += [part.cos().sum() for part in parts]
say("recorded on")
if sys.argv[1] == "fork":
    if (child := os.fork()) == 0:
        sys.exit(7)
    say("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    raise KeyError
parts[0].item()
"""


@pytest.mark.serial
@pytest.mark.parametrize("ending", ["fork", "interrupt"])
def test_nothing_waits_for_a_compile_but_its_results(tmp_path, ending):
    variables = {"LOCKSTEP_COMPILE": "always", "XLA_PERSISTENT_CACHE_PATH": ""}
    with scripts.Script(scripts.write(tmp_path, ENDLESS_COMPILE), ending, **variables) as script:
        script.wait_for("recorded on")
        if ending == "interrupt":
            script.process.send_signal(signal.SIGINT)
        assert script.finish(10) == (1 if ending == "fork" else -signal.SIGINT)
        assert ("child 7" if ending == "fork" else "KeyboardInterrupt") in script.output


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LOCKSTEP_COMPILE": " Never "}, "evaluated 1"),
        ({"LOCKSTEP_COMPILE": ""}, "evaluated 1"),
        ({"LOCKSTEP_COMPILE": "ALWAYS"}, "evaluated None"),
        ({"LOCKSTEP_COMPILE": "1"}, "LOCKSTEP_COMPILE is '1', but must be one of auto, always"),
        ({"LOCKSTEP_COMPILE": "never", "LOCKSTEP_HOST_KERNELS": 0}, "has only its compiler"),
    ],
    ids=json.dumps,
)
def test_the_variable_as_people_type_it(tmp_path, variables, expected):
    source = """
        from torch_xla.debug import metrics

        assert torch.ones(3).to("xla").sum().item() == 3
        print("evaluated", metrics.counter_value("EvaluatedPrograms"))
    """
    assert expected in scripts.run(scripts.write(tmp_path, source), **variables)[1]


def _drift_of_a_product_with_a_vector():
    length, term = 65_000, torch.tensor(5.3788)
    vector, matrix = (
        term.expand(dims).contiguous().to("xla") for dims in ((1, length), (length, 100))
    )
    return ((vector @ matrix).cpu() / (length * term.double() ** 2) - 1).abs().max().item()


@pytest.mark.parametrize("tier", ["always", "never"])
def test_the_kernel_keeps_a_long_product_with_a_vector_from_drifting(tier):
    assert in_tier(tier, _drift_of_a_product_with_a_vector) < 5e-5
