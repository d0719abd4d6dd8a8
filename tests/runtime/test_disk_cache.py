"""Compiled programs that outlive their process."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

import ranks
import scripts
import torch_xla.runtime as xr
from torch_xla import _plugins
from torch_xla.debug import metrics


@pytest.fixture(autouse=True)
def _always_compile(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_COMPILE", "always")


def _compute(rank, folder, read_only=False, is_full=False, compiling="always"):
    os.environ["LOCKSTEP_COMPILE"] = compiling
    xr.initialize_cache(folder, read_only)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if is_full:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    x = torch.arange(4.0).to("xla")
    assert ((x * 3).tolist(), (x + 3).tolist()) == ([0, 3, 6, 9], [3, 4, 5, 6])
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return (metrics.metric_data("CompileTime") or [0])[0]


def compiles(*args, count=1):
    return max(ranks.run(_compute, count, *args, group=False))


def entries(folder):
    return sorted(folder.glob("*/*"))


@pytest.mark.parametrize("compiling", ["always", "auto"])
def test_ranks_share_a_folder_and_a_warm_one_needs_no_compile(tmp_path, compiling):
    assert compiles(tmp_path, False, False, compiling, count=3) > 0
    assert len(entries(tmp_path)) == 2
    assert compiles(tmp_path, False, False, compiling, count=3) == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: own[: len(own) // 2],
        lambda own, other: b"",
        lambda own, other: other,
        lambda own, other: own[:-9] + bytes([own[-9] ^ 1]) + own[-8:],
    ],
    ids=["truncated", "empty", "foreign", "flipped"],
)
def test_a_bad_entry_costs_one_compile(tmp_path, damage):
    compiles(tmp_path)
    own, other = entries(tmp_path)
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert [compiles(tmp_path), compiles(tmp_path)] == [1, 0]


def test_a_read_only_or_full_folder_gains_nothing(tmp_path):
    assert compiles(tmp_path, True) == compiles(tmp_path, False, True) == 2
    assert not entries(tmp_path)


def test_warnings_and_what_the_key_covers(tmp_path):
    script = scripts.write(tmp_path, "say((torch.ones(1).to('xla') * 2).item())")
    folder = tmp_path / "cache"

    def output(path=folder, **variables):
        status, text = scripts.run(script, XLA_PERSISTENT_CACHE_PATH=path, **variables)
        assert (status, text.splitlines()[-1]) == (0, "2.0")
        return text

    assert "cannot be written to" in output(script / "below a file")
    assert "warning" not in output()
    entries(folder)[0].write_text("torn")
    assert "damaged or foreign entry" in output()
    output(LOCKSTEP_COMPILER_OPTIONS='{"xla_cpu_enable_fast_math": false}')
    assert len(entries(folder)) == 2


def test_a_copy_of_the_plugin_at_another_path_finds_the_same_entries(tmp_path):
    source = """
        import torch_xla.debug.metrics
        (torch.ones(1).to("xla") * 2).item()
        say(torch_xla.debug.metrics.counter_value("PersistentCacheHit"))
    """
    script = scripts.write(tmp_path, source)
    copy = shutil.copy(_plugins.current().find_plugin(), tmp_path)
    outputs = [
        scripts.run(script, XLA_PERSISTENT_CACHE_PATH=tmp_path / "cache", PJRT_LIBRARY_PATH=path)
        for path in ("", copy)
    ]
    Path(copy).unlink()
    assert outputs == [(0, "None\n"), (0, "1\n")]
