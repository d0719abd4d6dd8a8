"""docs/compatibility.md is true, and the small modules that it lists work."""

import importlib
import importlib.metadata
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
ROWS = re.findall(r"^\| `(torch_xla[\w.]*)` \| (.*?) \| (\w+) \|", PAGE, re.MULTILINE)
NAMES = [
    (module, name, status) for module, names, status in ROWS for name in names.split("`")[1::2]
]


def test_each_name_has_its_status():
    assert len(NAMES) > 100
    for module, name, status in NAMES:
        found = getattr(importlib.import_module(module), name, None)
        assert (found is None) == (status == "absent"), name
        if status == "refused":
            with pytest.raises(NotImplementedError, match="DTensor"):
                found()


def test_every_name_of_xm_is_listed():
    listed = {
        name for module, name, status in NAMES if module == xm.__name__ and status != "absent"
    }
    assert listed == set(xm.__all__)


def test_the_versions_are_those_tested():
    listed = re.findall(r"^\| `([\w-]+)` \| ([\d.]+) \|", PAGE, re.MULTILINE)
    assert len(listed) == 4
    assert listed == [(name, importlib.metadata.version(name)) for name, _ in listed]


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
