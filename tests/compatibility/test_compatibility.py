"""docs/compatibility.md is true, and the small modules that it lists work."""

import importlib
import re
from pathlib import Path

import pytest
import torch

import torch_xla.core.xla_model as xm
from torch_xla._internal import pjrt, tpu
from torch_xla.debug import profiler
from torch_xla.test import test_utils
from torch_xla.utils import serialization, utils

PAGE = (Path(__file__).parents[2] / "docs" / "compatibility.md").read_text()
ROWS = re.findall(
    r"^\| (`torch_xla.*?) \| (.*?) \| (same|differs|absent|new) \|", PAGE, re.MULTILINE
)
# A line for each public module of torch_xla 2.9, with its functions and classes.
UPSTREAM = {
    module: names
    for module, *names in map(
        str.split, Path(__file__).with_name("upstream_names.txt").read_text().splitlines()
    )
}
WHOLE = {
    module: status
    for modules, names, status in ROWS
    for module in modules.split("`")[1::2]
    if names == "all"
}
STATUS = {
    (modules.strip("`"), name): status
    for modules, names, status in ROWS
    for name in names.split("`")[1::2]
} | {
    (module, name): status
    for module, names in UPSTREAM.items()
    for whole, status in WHOLE.items()
    for name in names
    if f"{module}.".startswith(f"{whole}.")
}


def is_refused(found):
    return isinstance(found, type) and found.__new__.__name__ == "refuse"


def test_each_name_has_its_status():
    for (module, name), status in STATUS.items():
        found = getattr(importlib.import_module(module), name)
        assert is_refused(found) == (status == "absent"), (module, name)
        if status == "absent":
            with pytest.raises(NotImplementedError, match=rf"Lockstep has no {module}.{name}. \w+"):
                found()


def test_every_module_of_upstream_imports_and_every_name_is_listed():
    for module, names in UPSTREAM.items():
        importlib.import_module(module)
        assert not [name for name in names if (module, name) not in STATUS], module


def test_every_name_of_xm_is_listed():
    listed = {
        name for (module, name), it in STATUS.items() if module == xm.__name__ and it != "absent"
    }
    assert listed == set(xm.__all__)


def test_the_versions_are_those_tested():
    listed = re.findall(r"^\| `([\w-]+)` \| ([\d.]+) \|", PAGE, re.MULTILINE)
    pins = (Path(__file__).parents[2] / "constraints.txt").read_text().split()
    assert len(listed) == 10
    assert all(f"{name}=={version}" in pins for name, version in listed)


def scaled_ordinal(factor):
    return torch.tensor(xm.get_ordinal(), device="xla") * factor


def test_run_multiprocess_returns_results_by_ordinal(monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "3")
    assert pjrt.run_multiprocess(scaled_ordinal, 5, start_method="forkserver") == {
        0: 0,
        1: 5,
        2: 10,
    }


def test_lightning_sees_devices_only_if_they_were_asked_for(monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "3")
    assert tpu.num_available_devices() == 3
    monkeypatch.delenv("PJRT_DEVICE")
    assert tpu.num_available_devices() == 0


def test_serialization_reads_its_own_files_and_upstream_folders(tmp_path):
    serialization.save({"x": torch.ones(2, device="xla")}, tmp_path / "ours")
    assert serialization.load(tmp_path / "ours")["x"].tolist() == [1, 1]
    (tmp_path / "theirs.tensors").mkdir()
    torch.save(torch.arange(2), tmp_path / "theirs.tensors" / "tensor_0.pt")
    torch.save({"x": [serialization.TensorReference(0)]}, tmp_path / "theirs")
    assert serialization.load(tmp_path / "theirs")["x"][0].tolist() == [0, 1]


def test_sample_generator_and_getenv_as(monkeypatch):
    samples = utils.SampleGenerator("batch", 2)
    assert (len(samples), [*samples, *samples]) == (2, ["batch"] * 4)
    monkeypatch.setenv("FLAG", "0")
    assert (utils.getenv_as("FLAG", bool), utils.getenv_as("NO_FLAG", int, 7)) == (False, 7)


def test_a_training_update_is_printed_and_summarised(capsys):
    class Writer(list):
        def add_scalar(self, *entry):
            self.append(entry)

    test_utils.print_training_update(
        "xla:0", 3, torch.tensor(0.5, device="xla"), 8, 9, 1, writer := Writer()
    )
    assert "Device=xla:0/0 Epoch=1 Step=3 Loss=0.50000 Rate=8.00" in capsys.readouterr().out
    assert writer == [("examples/sec", 8, 3), ("average_examples/sec", 9, 3)]


def test_a_step_trace_is_a_span_that_syncs():
    seen = []
    with torch.profiler.profile() as recording, profiler.StepTrace("my step", step_num=1):
        xm.add_step_closure(seen.append, (1,))
    assert (seen, "my step" in [event.name for event in recording.events()]) == ([1], True)
