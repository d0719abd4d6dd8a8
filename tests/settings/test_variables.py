"""Variables work as people type them, and the three switches may change while a program runs."""

import pytest
import torch

import scripts
import torch_xla
import torch_xla.runtime as xr
from models import randn
from torch_xla._settings import environment


@pytest.mark.parametrize(
    ("text", "meaning"),
    [("1", True), (" True\r", True), ("ON", True), ("0", False), ("no", False), (" ", False)],
)
def test_both_languages_read_a_flag_alike(text, meaning, monkeypatch):
    monkeypatch.setenv("XLA_SYNC_WAIT", text)
    assert environment.read_flag("XLA_SYNC_WAIT", False) is meaning
    assert torch_xla._extension._C.sync_waits() is meaning


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("XLA_SYNC_WAIT", torch_xla.sync),
        ("LOCKSTEP_FALLBACK", lambda: torch.ones(1, device="xla").nonzero()),
        ("PJRT_SELECT_DEFAULT_DEVICE", xr.device_type),
    ],
)
def test_a_word_that_means_nothing_is_named(name, use, monkeypatch):
    torch.ones(1, device="xla")
    monkeypatch.setenv("PJRT_DEVICE", "")
    monkeypatch.setenv(name, "perhaps")
    with pytest.raises(ValueError, match=f"{name} is 'perhaps', but must be"):
        use()


@pytest.mark.filterwarnings("error")
def test_the_fallback_policy_follows_the_variable(monkeypatch):
    x = randn(2, 2).to("xla")
    monkeypatch.setenv("LOCKSTEP_FALLBACK", " Error")
    with pytest.raises(NotImplementedError):
        torch.linalg.slogdet(x)
    monkeypatch.setenv("LOCKSTEP_FALLBACK", "ALLOW ")
    torch.testing.assert_close(torch.linalg.slogdet(x)[1].cpu(), randn(2, 2).slogdet()[1])


@pytest.mark.parametrize(
    ("cache", "dumps", "made"), [("~/cache ", " ~/dumps", ["cache", "dumps"]), (" ", "", [])]
)
def test_folders(tmp_path, monkeypatch, cache, dumps, made):
    script = scripts.write(tmp_path, "say(xr.device_type(), (torch.ones(1).to('xla') + 1).item())")
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    folders = {"XLA_PERSISTENT_CACHE_PATH": cache, "LOCKSTEP_DUMP_DIR": dumps}
    assert scripts.run(script, HOME=home, PJRT_DEVICE=" cpu ", **folders) == (0, "CPU 2.0\n")
    assert sorted(path.name for path in home.iterdir()) == made
