"""Each message that explains a slow or stuck program, on a program that has that fault."""

import inspect
import json
import os
import re
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import ranks
import scripts
import torch_xla
import torch_xla.core.xla_model as xm
from models import loss_of, mlp, randn
from torch_xla.debug import profiler


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def line_in(path, text):
    number = next(i for i, line in enumerate(path.read_text().splitlines(), 1) if text in line)
    return f"{path}:{number}"


def warnings_of(function):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function()
    return [each for each in caught if each.category is torch_xla.PerformanceWarning]


def changing_shapes():
    model = mlp().to("xla")
    for size in range(40, 30, -1):
        model.zero_grad()
        loss_of(model, 0, size=size).backward()
        torch_xla.sync()


def growing_graph():
    x = randn(3).to("xla")
    for count in range(1, 10):
        y = x
        for _ in range(count):
            y = y.tanh().sin()
        y.cpu()


def changing_dim():
    x = randn(*[2] * 9).to("xla")
    for dim in range(9):
        x.sum(dim).cpu()


def reading_in_each_step():
    model = mlp().to("xla")
    for step in range(15):
        model.zero_grad()
        loss = loss_of(model, step)
        if loss.item() > 0:
            loss.backward()
        torch_xla.sync()


def falling_back():
    for _ in range(3):
        torch.unique_consecutive(randn(2, 2).to("xla"))


@pytest.mark.parametrize(
    ("program", "line", "message"),
    [
        (changing_shapes, "sync()", r"input \d was f32\[36,\d\], now f32\[35,\d\]\. Pad the data"),
        (growing_graph, "cpu()", r"it had 10 ops, now 12\. Run the same ops"),
        (changing_dim, "cpu()", r"a number in op \d \(a reduction\) has changed"),
        (reading_in_each_step, "item()", "reads a value on the host.* xm.add_step_closure"),
        (falling_back, "unique_consecutive", "aten::unique_consecutive has no XLA lowering"),
    ],
)
def test_one_warning_names_the_line(program, line, message, monkeypatch):
    monkeypatch.setattr("torch_xla._diagnosis.listener._warned", set())
    torch_xla.sync()
    (warning,) = warnings_of(program)
    assert (warning.filename, warning.lineno) == (__file__, line_of(program, line))
    assert re.search(message, str(warning.message))


def test_a_healthy_loop_gets_no_warning():
    def train():
        model = mlp().to("xla")
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(30):
            optimizer.zero_grad()
            loss = loss_of(model, step, size=3 if step % 10 == 9 else 8)
            loss.backward()
            optimizer.step()
            torch_xla.sync()
            (loss / 2).item()

    assert not warnings_of(train)


@pytest.mark.filterwarnings("ignore:aten.*nonzero")
def test_explain(tmp_path, capsys):
    def block(size):
        x = randn(size, 71).to("xla").cos()
        total = x.sum().item()
        places = (x < total).nonzero()
        places += 1
        torch_xla.sync()

    torch_xla.sync()
    block(2)
    with torch_xla.explain(stablehlo=tmp_path) as warm:
        block(2)
    assert [(cut.cause, cut.line) for cut in warm.cuts] == [
        ("a read on the host", f"{__file__}:{line_of(block, 'item()')}"),
        ("a CPU fallback", f"{__file__}:{line_of(block, 'nonzero')}"),
        ("sync()", f"{__file__}:{line_of(block, 'sync()')}"),
    ]
    assert not warm.compiles
    assert [each.what for each in warm.fallbacks] == ["aten::nonzero"]
    assert (warm.uploads[0].what, warm.downloads[0].what) == ("f32[2,71]", "f32[]")
    assert "stablehlo.cosine" in (tmp_path / f"program_{warm.cuts[0].program}.mlir").read_text()
    assert "explain: 3 cuts, 0 compiles, 1 fallback" in capsys.readouterr().err

    with torch_xla.explain(quiet=True) as cold:
        block(5)
    assert cold.compiles[0].compiled_because == "input 0 was f32[2,71], now f32[5,71]"
    assert not capsys.readouterr().err
    block(2)
    assert len(cold.cuts) == 3


def _profile(rank, folder):
    # A program that an earlier run left on disk would not be compiled.
    os.environ.update(LOCKSTEP_COMPILE="always", XLA_PERSISTENT_CACHE_PATH="")
    dist.init_process_group("xla", init_method="xla://")
    xm.rendezvous("start")
    with torch.profiler.profile() as profile:
        with profiler.StepTrace("step"):
            x = torch.ones(1 << 16).to("xla") * 2
            dist.all_reduce(x)
            time.sleep(2 * rank)
        x.cpu()
    profile.export_chrome_trace(str(folder / f"{rank}.json"))
    return {event.key for event in profile.key_averages()}


@pytest.mark.serial
def test_a_trace_shows_the_ranks_side_by_side_and_who_was_late(tmp_path):
    assert "xla::run program_1" in ranks.run(_profile, 2, tmp_path, group=False)[0]
    profiler.merge_traces([tmp_path / "0.json", tmp_path / "1.json"], tmp_path / "both.json")
    events = json.loads((tmp_path / "both.json").read_text())["traceEvents"]
    first, late = ({each["name"]: each for each in events if each["pid"] == i} for i in (0, 1))
    call = "all_reduce(sum) of f32[65536]"
    names = "record", "compile program_1", "run program_1", "upload", "wait and download"
    assert {"step", f"xla::move {call}", *(f"xla::{name}" for name in names)} <= first.keys()
    waited, arrived = first[f"xla::wait for {call}"], late[f"xla::wait for {call}"]
    assert waited["ts"] < arrived["ts"] <= waited["ts"] + waited["dur"] + 1000
    assert waited["dur"] > arrived["dur"]
    assert waited["tid"] != first["step"]["tid"]


@pytest.mark.parametrize(
    "profile",
    [
        torch.autograd.profiler.emit_itt,
        lambda: torch.profiler.profile(
            experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True)
        ),
    ],
)
def test_other_profilers_still_work(profile):
    with profile():
        assert (torch.ones(2).to("xla") + 1).tolist() == [2, 2]


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"traceEvents": [1]}', '{"traceEvents": [{"ph": "X", "pid": 1}]}']
)
def test_merging_names_a_file_that_is_no_trace(tmp_path, text):
    (path := tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.json is not a Chrome trace"):
        profiler.merge_traces([path], path)
    assert path.read_text() == text


def test_a_long_compile_says_so(tmp_path, accelerator):
    script = scripts.write(tmp_path, "say(torch.ones(2, device='xla').sum().item())")
    status, output = scripts.run_fresh(script, **accelerator, WRAPPER_FAULT="slow_compile")
    assert (status, output.count("still compiling program 1"), output.splitlines()[-1]) == (
        0,
        1,
        "2.0",
    )


@pytest.mark.parametrize("method", ["fork", "thread"])
def test_a_long_wait_says_for_whom_in_what_and_from_where(tmp_path, method):
    script = scripts.write(
        tmp_path,
        f"""
        def main(rank):
            x = torch.ones(3, device="xla")
            time.sleep(33 * rank)
            total = xm.all_reduce("sum", x)
            say(total.tolist())
        torch_xla.launch(main, start_method={method!r})
        """,
    )
    status, output = scripts.run(script, CPU_NUM_DEVICES=2)
    (notice,) = (line for line in output.splitlines() if "has waited" in line)
    assert status == 0
    assert "rank 0 has waited 30 s for rank 1 in all_reduce(sum) of f32[3]" in notice
    assert notice.endswith(f"called from {line_in(script, 'xm.all_reduce')}")


@pytest.mark.serial
def test_a_failed_job_ends_with_a_table(tmp_path):
    script = scripts.write(
        tmp_path,
        """
        def main(rank):
            xm.rendezvous("first")
            if rank == 1:
                time.sleep(100)
            if rank == 2:
                time.sleep(1)
                os.kill(os.getpid(), signal.SIGKILL)
            xm.rendezvous("second")
        torch_xla.launch(main, start_method="fork")
        """,
    )
    status, output = scripts.run(script, CPU_NUM_DEVICES=3)
    assert (status, output.count("The first cause is on top")) == (1, 1)
    rows = output.partition("last collective\n")[2].splitlines()[:3]
    first = f"after rendezvous 'first', from {line_in(script, 'first')}"
    second = f"in rendezvous 'second', from {line_in(script, 'second')}"
    expected = [
        ("2", "was killed by SIGKILL", first),
        ("0", "raised", second),
        ("1", "was still running", first),
    ]
    for row, (rank, state, call) in zip(rows, expected, strict=True):
        assert re.fullmatch(f"  {rank} +{state}.* {re.escape(call)}", row)


def test_the_doctor_passes_and_advises():
    status, output = scripts.run_fresh("-m", "torch_xla", CPU_NUM_DEVICES=999)
    assert status == 0
    for words in (torch.__version__, "xla_cpu_pjrt.so", "999 of type CPU", "Lower CPU_NUM_DEVICES"):
        assert words in output
    assert output.endswith("self-test: passed on 2 ranks\n")


def test_the_doctor_says_how_to_mend():
    status, output = scripts.run("-m", "torch_xla", PJRT_LIBRARY_PATH="/no/plugin.so")
    assert status == 1
    assert re.search("problem: .*Point it at a PJRT plugin", output.splitlines()[-1])
