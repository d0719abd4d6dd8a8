"""Bad input raises an exception that names the op and the values, and the device stays usable."""

import os
import re
import resource
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ranks
import scripts
import torch_xla
from torch_xla.debug import metrics


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="xla")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ones(2, 3) + ones(4), ["aten::add", "f32[2,3]", "f32[4]"]),
        (lambda: ones(2, 3) @ ones(4, 5), ["aten::mm", "2x3", "4x5"]),
        (
            lambda: ones(2, 2) @ ones(2, 2, dtype=torch.float64),
            ["aten::mm", "f32[2,2]", "f64[2,2]"],
        ),
        (lambda: ones(2, dtype=torch.int64).mul_(0.5), ["aten::mul_", "i64[2]"]),
        (lambda: ones(2) + torch.ones(2), ["aten::add", "xla:0", "cpu", ".to('xla:0')"]),
        (lambda: torch.ones(2).add_(ones(2)), ["aten::add_", "xla:0", "cpu"]),
        (lambda: torch.cat([ones(2, 3), ones(2, 4)]), ["aten::cat", "f32[2,4]"]),
        (lambda: F.conv2d(ones(1, 3, 8, 8), ones(4, 2, 3, 3)), ["aten::convolution", "2 channels"]),
        (lambda: F.conv2d(ones(1, 3, 8, 8), torch.ones(4, 3, 3, 3)), ["aten::convolution", "cpu"]),
        (lambda: ones(3).copy_(ones(2)), ["copy_", "f32[2]", "f32[3]"]),
        (lambda: ones(3).sum(4), ["aten::sum", "got 4"]),
        (lambda: torch.ones(1, device="xla:1"), ["xla:1"]),
        (lambda: torch_xla.device(2), ["xla:2"]),
    ],
)
def test_a_mistake_is_raised_at_its_line(mistake, words):
    pending = ones(2) * 3
    with pytest.raises((RuntimeError, IndexError)) as raised:
        mistake()
    for word in words:
        assert word in str(raised.value)
    assert pending.tolist() == [3, 3]


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, index: table[index],
        lambda table, index: F.embedding(index, table),
        lambda table, index: table.gather(0, index[None]),
        lambda table, index: table.index_put((index,), table[0]),
        lambda table, index: F.cross_entropy(table.T[:1], index),
    ],
)
@pytest.mark.parametrize("index", [4, -5])
def test_a_bad_index_is_raised_by_the_next_read(look_up, index):
    unrelated = ones(2) * 3
    poisoned = look_up(ones(4, 2), torch.tensor([index]).to("xla")) + 1
    with pytest.raises(IndexError, match=f"index {index} .* size 4"):
        torch_xla.sync(wait=True)
    with pytest.raises(IndexError):
        poisoned.cpu()
    assert unrelated.tolist() == [3, 3]


def test_a_fallback_is_counted_warns_once_and_can_be_an_error(monkeypatch):
    monkeypatch.setattr("torch_xla._diagnosis.listener._warned", set())
    x = torch.tensor([0, 2, 2])
    metrics.clear_counters()
    with pytest.warns(UserWarning, match="aten::bincount has no XLA lowering") as warned:
        results = [torch.bincount(x.to("xla")).tolist() for _ in range(2)]
    assert results[1] == [1, 0, 2]
    assert len(warned) == 1
    assert metrics.executed_fallback_ops() == ["aten::bincount"]
    assert metrics.counter_value("aten::bincount") == 2
    monkeypatch.setenv("LOCKSTEP_FALLBACK", "error")
    with pytest.raises(NotImplementedError, match="aten::bincount"):
        torch.bincount(x.to("xla"))


def test_a_lowering_that_declines_says_why(no_fallback):
    with pytest.raises(NotImplementedError, match=r"aten::exp2 .*the dtype"):
        ones(2, dtype=torch.complex64).exp2()


def test_bad_settings_are_named_and_can_be_corrected(tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    source = """
        for name, value in (each.split("=") for each in sys.argv[1:]):
            before = os.environ.copy()
            os.environ[name] = value
            try:
                torch.ones(1, device="xla")
            except (RuntimeError, ValueError) as error:
                say("refused:", str(error).splitlines()[0])
            os.environ.clear()
            os.environ.update(before)
        say("sum", torch.ones(2, device="xla").sum().item())
    """
    expected = {
        "PJRT_DEVICE=QPU": "PJRT_DEVICE is 'QPU'.* PJRT_DEVICE=CPU",
        "PJRT_LIBRARY_PATH=/no/plugin.so": "'/no/plugin.so', but there is no such file",
        f"PJRT_LIBRARY_PATH={tmp_path}/text.so": "cannot load the PJRT plugin .*text.so",
        "CPU_NUM_DEVICES=0": "CPU_NUM_DEVICES is '0', but must be .* at least 1",
        "CPU_NUM_DEVICES=two": "CPU_NUM_DEVICES is 'two'",
    }
    status, output = scripts.run(scripts.write(tmp_path, source), *expected)
    *refusals, last = output.splitlines()
    assert (status, last) == (0, "sum 2.0")
    for pattern, line in zip(expected.values(), refusals, strict=True):
        assert re.search(pattern, line)


def test_a_missing_cpu_plugin_names_its_package(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="pip install xla-cpu-pjrt"):
        torch_xla.launch(print)


def test_a_build_for_another_torch_says_how_to_mend_it():
    status, output = scripts.run_fresh(
        "-c", "import torch; torch.__version__ = '2.99.1'; import torch_xla"
    )
    assert status == 1
    assert re.search(
        r"ImportError: .* built for torch 2\.\d+, but torch 2.99.1 .*pip install", output
    )


@pytest.mark.parametrize(
    ("present", "absent", "remedy"),
    [
        ("GLIBCXX_3.4.21", "GLIBCXX_9.9.99", "conda update"),
        ("GLIBC_2.17", "GLIBC_9.99", "Rebuild it"),
        ("_ZN3c10", "_ZN3c99", "Rebuild it"),
    ],
)
def test_a_core_that_cannot_be_linked_says_how_to_mend_it(tmp_path, present, absent, remedy):
    copy = shutil.copytree(Path(torch_xla.__file__).parent, tmp_path / "torch_xla")
    for binary in copy.glob("_extension/_C.*.so"):
        binary.write_bytes(binary.read_bytes().replace(present.encode(), absent.encode()))
    # -S keeps an editable install from leading the import back to the original.
    path = os.pathsep.join([str(tmp_path), *sys.path])
    status, output = scripts.run_fresh("-SP", "-c", "import torch_xla", PYTHONPATH=path)
    assert status == 1
    assert re.search(f"ImportError: .*{absent}.*{remedy}", output.splitlines()[-1])


def test_an_error_that_nothing_read_fails_the_process(tmp_path):
    source = """
        poisoned = torch.ones(2, device="xla")[torch.tensor([9], device="xla")]
        with torch_xla.experimental.eager_mode_context(True):
            poisoned + 1
    """
    status, output = scripts.run_fresh(scripts.write(tmp_path, source))
    assert status == 1
    assert "index 9 is out of bounds" in output


def _run_out_of_memory(rank):
    weight, step = torch.ones(4).to("xla"), torch.zeros(()).to("xla")
    (weight * 2).sum().item()  # The plugin's threads take their address space now.
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    # Each large tensor would fit, but not all of them.
    resource.setrlimit(resource.RLIMIT_AS, (used + (6 << 30), resource.RLIM_INFINITY))
    weight.mul_(3)
    step.add_(1)
    large = [weight[0] + torch.arange(1 << 28, device="xla") * each for each in range(12)]
    with pytest.raises(torch.OutOfMemoryError, match="more bytes"):
        torch_xla.sync(wait=True)
    with pytest.raises(torch.OutOfMemoryError):
        large[0].cpu()
    return weight.tolist(), step.item()


def test_a_program_that_cannot_allocate_loses_only_its_large_values():
    assert ranks.run(_run_out_of_memory, 1, group=False) == [([3] * 4, 1)]
