"""How programs reach an accelerator's plugin: queued, numbered, tupled, and for which devices."""

import collections
import contextlib
import os
import re
import threading
from pathlib import Path

import pytest
import torch

import models
import scripts
import torch_xla
import torch_xla.core.xla_model as xm
import wrapper
from collectives.test_threads import MEETINGS, run
from ranks import in_process
from torch_xla.debug import metrics


@pytest.fixture
def posing(accelerator, tmp_path):
    files = {"WRAPPER_LOG": tmp_path / "log", "WRAPPER_GATE": tmp_path / "gate"}
    files["WRAPPER_LOG"].touch()
    files["LOCKSTEP_DUMP_DIR"] = tmp_path / "programs"
    return lambda name, devices=2: wrapper.posing_as(name, accelerator, devices) | files


def logged():
    return Path(os.environ["WRAPPER_LOG"]).read_text().splitlines()


def dumped(folder):
    return "".join(path.read_text() for path in (folder / "programs").iterdir())


def _stepper(rank):
    model = models.mlp().to(torch_xla.device())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(label=0):
        optimizer.zero_grad()
        x, labels = models.randn(4, 6, seed=rank), torch.full((4,), label)
        device = torch_xla.device()
        torch.nn.functional.cross_entropy(model(x.to(device)), labels.to(device)).backward()
        xm.optimizer_step(optimizer, barrier=True)

    return model, step


_both = threading.Barrier(2)


def _steps_behind_a_gate(rank):
    def count():
        return sum(line.startswith("launch") and int(line.split()[2]) > 2 for line in logged())

    model, step = _stepper(rank)
    for _ in range(2):
        step()
    xm.wait_device_ops()
    _both.wait()
    gate, before = Path(os.environ["WRAPPER_GATE"]), count()
    _both.wait()
    gate.touch()
    for _ in range(3):
        step()
    were_queued = scripts.wait_until(lambda: count() == before + 6, 30)
    _both.wait()
    gate.unlink(missing_ok=True)
    xm.wait_device_ops()
    return (
        were_queued,
        [line.split()[1] for line in logged() if line.startswith("launch")],
        model.state_dict(),
    )


@MEETINGS
def test_steps_are_queued_before_the_last_has_ended_and_share_their_ids(posing, on_device):
    model = models.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        x = torch.cat([models.randn(4, 6, seed=rank) for rank in range(2)])
        torch.nn.functional.cross_entropy(model(x), torch.zeros(8, dtype=torch.int64)).backward()
        optimizer.step()
    for were_queued, ids, weights in run(
        _steps_behind_a_gate, 2, on_device=on_device, **posing("cuda")
    ):
        assert were_queued
        assert set(collections.Counter(each for each in ids if each != "0").values()) == {2}
        models.assert_close(weights, model.state_dict())


_SLOW = 700


def _runs_ahead(rank, fault):
    """A step takes the device far longer than the host, which so is always steps ahead."""
    x = torch.eye(_SLOW).to(torch_xla.device())
    labels = [
        torch.tensor([_SLOW * (fault == "index" and (i, rank) == (8, 1))]).to(x.device)
        for i in range(12)
    ]
    for step, label in enumerate(labels):
        if (step, rank) == (8, 1) and fault == "returns":
            return None
        while (step, rank) == (8, 1) and fault == "sleeps":
            threading.Event().wait(0.05)
        x = x @ x @ x @ x + x[label] * 0
        x = xm.all_reduce("max" if (step, rank, fault) == (8, 1, "differs") else "sum", x / 2)
        if (step, rank) == (8, 1) and fault == "logs":
            x[0, 0].item()
        torch_xla.sync()
    return x.trace().item(), metrics.counter_value("MetAhead")


@pytest.mark.parametrize("fault", ["", "logs"])
def test_members_that_are_ahead_meet_ahead(posing, fault):
    for trace, met_ahead in run(_runs_ahead, 2, fault, on_device=True, **posing("cuda")):
        assert trace == _SLOW
        assert met_ahead >= 2


@MEETINGS
@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("differs", RuntimeError, r"the ranks disagree, for rank \d is in all_reduce"),
        ("returns", RuntimeError, "rank 1 has exited without making this call"),
        ("index", IndexError, str(_SLOW)),
        pytest.param("sleeps", RuntimeError, "rank 1 did not arrive", marks=pytest.mark.serial),
    ],
)
def test_a_fault_is_named_although_steps_are_queued(posing, on_device, fault, kind, message):
    timeout = 4 if fault == "sleeps" else 120
    with pytest.raises(kind, match=message):
        run(_runs_ahead, 2, fault, on_device=on_device, LOCKSTEP_TIMEOUT=timeout, **posing("cuda"))


def _bad_index_then_collective(rank):
    gate = Path(os.environ["WRAPPER_GATE"])
    gate.touch()
    x = torch.ones(2).to(torch_xla.device())
    picked = x[torch.tensor([5 * rank]).to(x.device)] + x * 2
    torch_xla.sync()
    total = xm.all_reduce("sum", picked)
    torch_xla.sync()
    _both.wait()
    has_leaked = scripts.wait_until(lambda: any(re.match("launch [1-9]", x) for x in logged()), 1)
    gate.unlink(missing_ok=True)
    with pytest.raises((IndexError, RuntimeError), match="index 5"):
        total.cpu()
    with contextlib.suppress(RuntimeError):
        xm.wait_device_ops()
    return has_leaked


def test_nothing_from_a_bad_index_is_sent_while_its_verdict_is_open(posing):
    assert run(_bad_index_then_collective, 2, **posing("cuda")) == [False, False]


def _layers(x, weight_of):
    for layer in range(3):
        weight = weight_of(layer)
        x = (x * weight[0]) @ weight
        x = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    return x


def _with_sharded_weights(rank):
    def gathered(layer):
        return xm.all_gather(models.randn(4, 4, seed=layer).chunk(2)[rank].to(torch_xla.device()))

    return _layers(models.randn(1, 1, 130, 4).to(torch_xla.device()), gathered)


def test_gathers_that_are_paced_bring_the_same_weights(posing):
    expected = _layers(models.randn(1, 1, 130, 4), lambda layer: models.randn(4, 4, seed=layer))
    for got in run(_with_sharded_weights, 2, **posing("cuda")):
        models.assert_close(got, expected, 1e-3)


def _one_step():
    models.loss_of(models.mlp().to("xla"), 0, size=64).backward()
    kept = torch.ones(4, 64).to("xla").sum(1)
    torch_xla.sync(wait=True)
    return kept.cpu(), dumped(Path(os.environ["LOCKSTEP_DUMP_DIR"]).parent)


def test_the_cpu_without_kernels_gets_what_any_plugin_gets(posing, tmp_path):
    plain = {"LOCKSTEP_HOST_KERNELS": 0, "LOCKSTEP_DUMP_DIR": tmp_path / "cpu/programs"}
    (_, ours), (_, theirs) = (in_process(_one_step, **each) for each in (plain, posing("any", 1)))
    assert "stablehlo.reduce" in ours
    assert ours == theirs


def _copy():
    x = torch.arange(6.0).to("xla:0")
    y = (x * 2).view(2, 3).T.to("xla:1", torch.float64)
    x += 1
    with torch.xla.device(0):
        torch_xla.sync(wait=True)
    with torch.xla.device(1):
        y += 1
        torch_xla.sync(wait=True)
    return [line for line in logged() if not line.startswith("launch")], y.tolist()


def test_a_copy_between_devices_does_not_visit_the_host(posing):
    assert in_process(_copy, **posing("cuda")) == (["copy"], [[1, 7], [3, 9], [5, 11]])


def _sum_of(count):
    total = torch.cat([torch.full((1,), 1.0 * i).to("xla") for i in range(count)]).sum().item()
    return total, "tupled" in logged()


@pytest.mark.parametrize(("name", "count", "is_tupled"), [("tpu", 2001, True), ("tpu", 9, False)])
def test_a_tpu_gets_many_arguments_as_one(posing, name, count, is_tupled):
    assert in_process(_sum_of, count, **posing(name)) == (count * (count - 1) / 2, is_tupled)


def _on_a_tpu(rank):
    _stepper(rank)[1]()
    x = torch.tensor([2**40 + rank, -rank]).to(torch_xla.device())
    in_pairs = xm.all_gather(x[1:], groups=[[0, 2], [3, 1]])
    return [each.tolist() for each in (xm.all_reduce("max", x), xm.all_reduce("min", x), in_pairs)]


@MEETINGS
def test_a_tpus_programs_are_for_all_devices_and_only_sum_64_bits(posing, tmp_path, on_device):
    for rank, got in enumerate(run(_on_a_tpu, 4, on_device=on_device, **posing("tpu", 4))):
        assert got == [[2**40 + 3, 0], [2**40, -3], [[0, -2], [-3, -1]][rank % 2]]
    text = dumped(tmp_path)
    assert set(re.findall(r'all_reduce".*?tensor<(\w+)>', text)) == {"f32"}
    assert {"[[0, 2], [1, 3]]", "[[3, 1], [2, 0]]"} < set(
        re.findall(r"replica_groups = dense<(.*?)>", text)
    )
    assert set(re.findall("// devices: (.+)", text)) == {"0 1 2 3"}
