"""The manual and the packaging say what is so."""

import importlib.metadata
import re
import subprocess
from pathlib import Path

import pytest

import scripts
import torch_xla

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def sources(folder, *suffixes):
    return [path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]


def test_every_variable_is_on_one_page():
    paths = sources("csrc", ".cpp") + sources("torch_xla", ".py")
    # That module only offers upstream's names.
    text = "".join(path.read_text() for path in paths if path.name != "xla_env_vars.py")
    families = "LOCKSTEP|PJRT|XLA|TPU|CLOUD|LIBTPU|CPU|CUDA|GCE|"
    families += "MASTER|LOCAL|GROUP|GLOO|OMP|TF|TORCHELASTIC"
    used = set(re.findall(f'"((?:{families})_[A-Z_]+)"', text))
    page = (ROOT / "docs/configuration.md").read_text()
    assert len(used) > 40
    assert not {name for name in used if f"`{name}`" not in page}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text):
        assert (page.parent / target).exists(), target
    for name in re.findall(r"`([a-z_]+/[\w/]+\.(?:cpp|h|py))`", text):
        assert any((ROOT / top / name).exists() for top in (".", "csrc", "torch_xla")), name


SAMPLES = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sample.py").write_text(SAMPLES[name])
    assert scripts.run("sample.py", CPU_NUM_DEVICES=2)[0] == 0


def test_the_two_versions_agree():
    assert importlib.metadata.version("torch_xla") == torch_xla.__version__


def test_another_platform_is_told_so(tmp_path):
    other = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=riscv64"
    done = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path, *other], capture_output=True, text=True
    )
    assert "runs only on Linux on x86-64, and this is Linux on riscv64" in " ".join(
        done.stderr.split()
    )
