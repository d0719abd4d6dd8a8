"""Variables work as people type them, and the three switches may change while a program runs."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ranks
import scripts
import torch_xla
import torch_xla.runtime as xr
from models import randn
from torch_xla._settings import choices, environment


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
        x.nonzero()
    monkeypatch.setenv("LOCKSTEP_FALLBACK", "ALLOW ")
    torch.testing.assert_close(x.nonzero().cpu(), randn(2, 2).nonzero())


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


@pytest.mark.parametrize("text", ["0", "-1", "inf", " Never", "none", "1e30", "9" * 40])
def test_a_timeout_that_means_never(text, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_TIMEOUT", text)
    assert choices.timeout() > timedelta(days=3650)


@pytest.mark.parametrize(("text", "seconds"), [("0.5", 0.5), ('"60"', 60), ("", 1800)])
def test_a_timeout_in_seconds(text, seconds, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_TIMEOUT", text)
    assert choices.timeout() == timedelta(seconds=seconds)


@pytest.mark.parametrize("text", ["nan", "5 minutes"])
def test_a_timeout_that_is_no_number_is_named(text, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_TIMEOUT", text)
    with pytest.raises(ValueError, match=f"LOCKSTEP_TIMEOUT is '{text}'"):
        choices.timeout()


def wait_without_limit(rank):
    dist.init_process_group("xla", init_method="xla://", timeout=timedelta(days=10**6))
    for group in (None, dist.new_group(timeout=timedelta.max)):
        time.sleep(0.3 * rank)
        work = dist.all_reduce(x := torch.ones(1), group=group, async_op=True)
        work.wait(timedelta(days=10**6))
        assert x.item() == 2


def test_a_group_may_wait_for_ever():
    ranks.run(wait_without_limit, 2, group=False)


def test_a_url_for_a_folder_is_named_and_makes_no_folder(tmp_path, monkeypatch):
    script = scripts.write(tmp_path, "say((torch.ones(1).to('xla') + 1).item())")
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    urls = {"XLA_PERSISTENT_CACHE_PATH": "gs://bucket/cache", "LOCKSTEP_DUMP_DIR": "s3://bucket"}
    status, output = scripts.run(script, LOCKSTEP_COMPILE="always", **urls)
    assert (status, list(here.iterdir())) == (0, [])
    for name, url in urls.items():
        assert f"{name} is the URL '{url}'" in output


FLAGS = """
    try:
        torch.ones(1).to("xla")
    except ValueError as error:
        say(error)
    os.environ["XLA_FLAGS"] = " --xla_cpu_enable_fast_math=false"
    say("then", torch.ones(1).to("xla").item())
"""


@pytest.mark.parametrize(
    "flags", ["--xla_no_such=1", "--xla_cpu_enable_fast_math=maybe", "xla_dump"]
)
def test_mistyped_flags_do_not_end_the_process(flags, tmp_path):
    status, output = scripts.run(scripts.write(tmp_path, FLAGS), XLA_FLAGS=flags)
    assert status == 0
    assert f"XLA_FLAGS is '{flags}', which the plugin refuses" in output
    assert "then 1.0" in output


def test_ranks_may_spell_their_host_in_different_ways(tmp_path):
    script = scripts.write(tmp_path, "say(xm.mesh_reduce('count', 1, sum))")
    common = {"WORLD_SIZE": 2, "MASTER_PORT": scripts.free_port(), "LOCKSTEP_TIMEOUT": 60}
    with (
        scripts.Script(script, RANK=0, MASTER_ADDR="LocalHost", **common) as first,
        scripts.Script(script, RANK=1, MASTER_ADDR="127.0.0.1", **common) as second,
    ):
        assert (first.finish(), second.finish(), first.output) == (0, 0, "2\n")


def test_a_request_to_narrow_float32_is_not_silently_ignored(tmp_path):
    script = scripts.write(tmp_path, "torch.ones(1).to('xla')")
    assert "XLA_USE_BF16 is set, but" in scripts.run(script, XLA_USE_BF16="true")[1]
