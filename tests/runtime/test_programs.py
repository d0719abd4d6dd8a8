"""When programs are cut, compiled and reused."""

import itertools
import os
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ranks
import scripts
import torch_xla
import torch_xla.core.xla_model as xm
from models import assert_as_eager, assert_close, compiles, executions, loss_of, mlp, randn
from torch_xla.debug import metrics


@pytest.fixture(autouse=True)
def _nothing_pending():
    torch_xla.sync(wait=True)


def test_graphs_that_differ_only_in_wiring_never_share_a_program():
    a, b = randn(7, 11), randn(7, 11, seed=1)
    inputs = a.to("xla"), b.to("xla")

    def wired(x, wiring):
        p, q, r = (x[index] for index in wiring)
        return x[0] / x[1] + (p - q) * r

    for expected_compiles in (8, 0):
        before = compiles()
        for wiring in itertools.product((0, 1), repeat=3):
            assert_close(wired(inputs, wiring), wired((a, b), wiring))
        assert compiles() - before == expected_compiles


def test_scalars_are_arguments_even_when_equal_or_special():
    x = randn(13)
    torch_xla.sync()
    uploaded, before = x.to("xla"), compiles()
    for a, b in [(2.0, 2.0), (2.0, 3.0), (1.0, 0.0), (0.0, -1.0), (1e-30, float("inf"))]:
        assert_close(uploaded * a + b, x * a + b)
    assert compiles() - before == 1


def test_scalars_keep_full_precision():
    assert (torch.zeros(1, dtype=torch.float64, device="xla") + 0.1).item() == 0.1
    assert (torch.zeros(1, dtype=torch.int64, device="xla") + (2**62 + 1)).item() == 2**62 + 1


def test_a_node_runs_once():
    shared = randn(5).to("xla").exp()
    (shared + 1).cpu()
    before = executions()
    assert_close(shared, randn(5).exp())
    assert executions() == before


@pytest.mark.parametrize("syncs", [True, False])
def test_a_training_loop_settles(syncs):
    def train(device):
        model = mlp().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        for step in range(20):
            if step == 5:
                xm.wait_device_ops()
                before = compiles()
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
            schedule.step()
            if syncs:
                torch_xla.sync()
        assert compiles() == before
        return model.state_dict()

    assert_as_eager(train, 1e-4)


def test_a_long_chain_is_cut_into_repeating_programs():
    x, before = torch.zeros(3, device="xla"), compiles()
    for _ in range(20_000):
        x = x + 1
    assert x.tolist() == [20_000] * 3
    assert compiles() - before <= 4


@torch.no_grad()
def sample(device, steps, reads):
    model, x = mlp().to(device), randn(3, 6).to(device)
    rates = torch.linspace(0.1, 0.2, steps).to(device)
    for step in range(steps):
        if not reads or rates[step] > 0:
            x = x - model(x).repeat(1, 2).tanh() * rates[step]
    return x.cpu()


@pytest.mark.parametrize("reads", [False, True])
def test_a_loop_that_never_syncs_settles_into_short_programs(reads):
    with torch_xla.explain(quiet=True) as report:
        result = sample("xla", 300, reads)
    assert_close(result, sample("cpu", 300, reads), 1e-4)
    assert len({cut.program for cut in report.cuts}) <= 6
    assert max(cut.ops for cut in report.cuts) < 400


def test_a_loop_is_left_whole_in_a_region_for_autograd_and_where_it_is_only_layers():
    cell, shared = nn.Linear(4, 4).to("xla"), randn(4).to("xla")
    weights = [randn(4, 4, seed=seed).to("xla") for seed in range(200)]
    x = y = z = shared
    torch_xla.sync()
    with torch_xla.explain(quiet=True) as report:
        for weight in weights:
            x = (weight @ x + shared).tanh()
        for _ in range(200):
            y = cell(y).tanh()
        with torch_xla.step():
            for _ in range(200):
                z = (z + shared).sum(0)
    assert [cut.cause for cut in report.cuts] == ["sync()"] * 2


@pytest.mark.parametrize("make", [torch.zeros, torch.empty])
def test_a_buffer_that_gains_a_row_in_each_step_settles(make):
    buffer, row = make(100, 8, device="xla"), torch.ones(8).to("xla")
    for step in range(40):
        if step == 3:
            before = compiles()
        buffer[step] = row * step
        total = buffer[torch.tensor([0, step // 2, step]).to("xla")].sum()
        torch_xla.sync()
        assert total.item() == 8 * (step // 2 + step)
    assert compiles() == before


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad])
def test_a_fused_optimizers_first_step_is_the_program_of_the_later_ones(kind):
    def train(device):
        model = mlp().to(device)
        optimizer, counts = kind(model.parameters(), 0.01, fused=True), set()
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
            torch_xla.sync()
            counts.add(compiles())
        assert len(counts) == 1
        return model.state_dict()

    assert_as_eager(train, 1e-4)


ACCUMULATION = """
from torch_xla.debug import metrics

layers = [torch.nn.Linear(1024, 1024, bias=False) for _ in range(4)]
model, x = torch.nn.Sequential(*layers).to("xla"), torch.randn(8, 1024).to("xla")
for passes in (6, 64):
    model.zero_grad()
    for index in range(passes):
        model(x + index).square().mean().backward()
    torch_xla.sync(wait=True)
    print(xm.get_memory_info()["peak_bytes_used"] >> 20, metrics.counter_value("UncachedCompile"))
"""


def test_accumulating_gradients_needs_no_more_memory_or_programs_for_more_passes(tmp_path):
    status, output = scripts.run(scripts.write(tmp_path, ACCUMULATION))
    assert status == 0
    peak, programs, later_peak, later_programs = map(int, output.split()[-4:])
    assert later_programs == programs
    assert later_peak - peak < 100  # Each pass makes 16 MB of gradients.


EVALUATION = """
def peak():
    # A compiler that runs beside the programs splinters the heap, by a varying amount.
    is_compiled = os.environ.get("LOCKSTEP_COMPILE") == "always"
    return (torch.xla.max_memory_allocated if is_compiled else torch.xla.max_memory_reserved)()
x, weight = torch.ones(1024, 8).to("xla"), torch.ones(8, 4096).to("xla")
for passes in (4, 100):
    total = 0
    for index in range(passes):
        scores = (x + index) @ weight
        total = total + ((scores.relu() @ weight.T).amax() if sys.argv[1] == "number" else scores)
    print(total.amax().item(), peak() >> 20)
"""


@pytest.mark.parametrize(("kind", "terms"), [("number", 8 * 4096), ("tensor", 8)])
def test_a_running_total_does_not_hold_every_pass(kind, terms, tmp_path):
    status, output = scripts.run(scripts.write(tmp_path, EVALUATION), kind)
    assert status == 0
    _, peak, total, later_peak = map(float, output.split()[-4:])
    assert total == terms * sum(range(1, 101))
    assert later_peak - peak < 400  # Each pass makes 16 MB of scores.


def test_accumulated_gradients_are_eagers():
    def accumulate(device):
        model = mlp().to(device)
        for step in range(7):
            loss_of(model, step).backward()
        return [each.grad for each in model.parameters()]

    assert_as_eager(accumulate)


def test_passes_within_a_pass_do_not_cut():
    model, x = mlp().to("xla"), randn(8, 6).to("xla").requires_grad_()
    torch_xla.sync()
    with torch_xla.explain(quiet=True) as report:
        losses = [checkpoint(model, x * i, use_reentrant=True).sum() for i in range(3)]
        sum(losses).backward()
    assert not report.cuts


def test_threads_may_record_at_once():
    totals = [torch.zeros(17, device="xla") for _ in range(4)]

    def count(total):
        for step in range(40):
            total.add_(1)
            if step % 20 == 0:
                total.cpu()

    threads = [threading.Thread(target=count, args=(total,)) for total in totals]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.stack(totals).unique().tolist() == [40]


def count_cuts_compiles_runs_and_transfers(rank):
    del os.environ["XLA_PERSISTENT_CACHE_PATH"]
    randn(2).to("xla").sin().cpu()
    metrics.clear_all()
    assert metrics.metric_data("CompileTime") is None
    for _ in range(3):
        result = randn(19, 23).to("xla").cos()
        torch_xla.sync()
        result.cpu()
    counts = {name: metrics.metric_data(name)[0] for name in metrics.metric_names()}
    assert counts == {
        "CompileTime": 1,
        "ExecuteTime": 3,
        "TransferToDeviceTime": 3,
        "TransferFromDeviceTime": 3,
    }
    assert (metrics.counter_value("MarkStep"), metrics.counter_value("CachedCompile")) == (3, 2)
    assert "Metric: CompileTime\n  TotalSamples: 1\n" in metrics.short_metrics_report()
    assert "Counter: UncachedCompile\n  Value: 1\n" in metrics.metrics_report()


def test_metrics():
    ranks.run(count_cuts_compiles_runs_and_transfers, 1, group=False)


def test_programs_can_be_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_DUMP_DIR", str(tmp_path))
    randn(29, 3).to("xla").tanh().cpu()
    (dump,) = tmp_path.iterdir()
    assert "stablehlo.tanh" in dump.read_text()


def test_closures_run_in_order_after_the_next_sync():
    seen, value = [], torch.ones((), device="xla") + 1
    xm.add_step_closure(lambda x: seen.append(x.item()), (value,))
    xm.add_step_closure(seen.append, ("second",))
    assert not seen
    torch_xla.sync()
    torch_xla.sync()
    assert seen == [2, "second"]


def test_a_closure_error_leaves_sync_and_keeps_the_later_closures():
    seen = []
    xm.add_step_closure(lambda: 1 / 0)
    xm.add_step_closure(seen.append, (1,))
    with pytest.raises(ZeroDivisionError):
        torch_xla.sync()
    torch_xla.sync()
    assert seen == [1]


def test_an_asynchronous_closure_error_is_raised_later():
    done = threading.Event()
    release = threading.Event()
    xm.add_step_closure(lambda: release.wait(60) / 0, run_async=True)
    xm.add_step_closure(done.set, run_async=True)
    torch_xla.sync()
    release.set()
    assert done.wait(60)
    xm.add_step_closure(done.clear)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch_xla.sync()


def test_eager_mode_runs_each_op_but_a_compiled_region_once():
    x = randn(3).to("xla")
    with torch_xla.experimental.eager_mode_context(True):
        for function, runs in [
            (lambda: x.sin().cos(), 2),
            (torch_xla.compile(lambda: x.sin().cos()), 1),
        ]:
            before = executions()
            result = function()
            xm.wait_device_ops()
            assert executions() - before == runs
            assert_close(result, randn(3).sin().cos())
    assert not torch_xla.experimental.is_eager_mode()


@pytest.mark.parametrize("split", [lambda x: (x + 1).item(), lambda x: torch_xla.sync()])
def test_full_graph_refuses_a_cut(split):
    x = torch.ones((), device="xla")
    with pytest.raises(RuntimeError, match="full_graph"):
        torch_xla.compile(split, full_graph=True)(x)
    assert (x + 1).item() == 2


def test_max_different_graphs():
    double = torch_xla.compile(lambda x: x * 2, max_different_graphs=2, name="double")
    for size in (1, 2, 1, 2):
        assert double(torch.ones(size).to("xla")).tolist() == [2] * size
    with pytest.raises(RuntimeError, match=r"double .* max_different_graphs=2"):
        double(torch.ones(3).to("xla"))


def test_a_region_cuts_on_an_exception_too():
    def fail(kept):
        with torch_xla.step():
            kept.append(randn(2).to("xla") + 1)
            raise KeyError

    before, kept = executions(), []
    with pytest.raises(KeyError):
        fail(kept)
    xm.wait_device_ops()
    assert executions() == before + 1


def test_openxla_trains_as_eager_does():
    def train(device):
        model = mlp().to(device)
        compiled = (
            torch.compile(model, backend="openxla", fullgraph=True) if device == "xla" else model
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, size in enumerate([8, 8, 5, 3]):
            optimizer.zero_grad()
            loss_of(compiled, step, size=size).backward()
            optimizer.step()
        return model.state_dict()

    assert_as_eager(train)
