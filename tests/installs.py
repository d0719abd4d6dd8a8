"""Installs Lockstep into fresh environments outside the checkout, and runs the demo in each.

`make test-install` runs the rows below, which between them cover each Python, torch, installer and
source. The git rows build the last commit, which takes minutes each.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
OWN_PYTHON = "{}.{}".format(*sys.version_info)
OLDEST, NEWEST = "2.11.0", "2.16.0"
# Its ops are registered in another way there.
DEPENDS_ON_VERSION = "torch_patches/test_sharding.py::test_against_unsharded_training"

# Python, torch, the installer, and what it is given. The wheel in dist/ is for the newest torch.
ROWS = [
    (OWN_PYTHON, NEWEST, "pip", "wheel over upstream"),
    (OWN_PYTHON, NEWEST, "uv", "wheel"),
    (OWN_PYTHON, OLDEST, "pip", "wheel for another torch"),
    ("3.12", OLDEST, "uv", "git"),
    ("3.13", NEWEST, "pip", "git"),
]


def run(*command, folder, check=True, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert not check or done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}"
    return done.stdout


def try_row(uv, folder, version, torch, installer, source):
    python = folder / "env/bin/python"
    run(uv, "venv", "--seed", "--python", version, "env", folder=folder)
    by_uv = [uv, "pip", "install", "--python", python]
    install = by_uv if installer == "uv" else [python, "-m", "pip", "install"]
    run(*by_uv, f"torch=={torch}", "scikit-learn", folder=folder)
    if source == "wheel over upstream":
        # It is never imported: that would ask a cloud's metadata address.
        run(*by_uv, "--no-deps", "torch_xla==2.9.0", folder=folder)
    if source == "git":
        run(*by_uv, "scikit-build-core", "cmake", "ninja", "xla-cpu-pjrt", folder=folder)
        path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
        run(*install, "--no-build-isolation", f"git+{ROOT.as_uri()}", folder=folder, PATH=path)
    else:
        (wheel,) = ROOT.glob(f"dist/*-cp{version.replace('.', '')}-*.whl")
        run(*install, wheel, folder=folder)

    installed = run(uv, "pip", "list", "--python", python, "--format=freeze", folder=folder).split()
    assert f"torch=={torch}" in installed, "torch was replaced"
    assert [each for each in installed if each.startswith("torch-xla") and "lockstep" in each]
    assert not list(folder.glob("env/lib/*/site-packages/_XLAC*")), "upstream's binary is left"
    assert list(folder.glob("env/lib/*/site-packages/torch_xla/py.typed"))
    if source == "wheel for another torch":
        output = run(python, "-c", "import torch_xla", folder=folder, check=False)
        assert "--no-build-isolation" in output.splitlines()[-1], output
        return "says how to rebuild"
    if torch == OLDEST:
        run(*by_uv, "pytest", "pytest-timeout", folder=folder)
        run(python, "-m", "pytest", f"{ROOT}/tests/{DEPENDS_ON_VERSION}", folder=folder)
    shutil.copy(ROOT / "examples/digits.py", folder)
    assert "passed on 2 ranks" in run(python, "-m", "torch_xla", folder=folder)
    return run(python, "digits.py", folder=folder, CPU_NUM_DEVICES="2").splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=range(len(ROWS)))
    failures = 0
    with tempfile.TemporaryDirectory() as tools:
        run(sys.executable, "-m", "pip", "install", "--target", tools, "uv", folder=tools)
        for row in (ROWS[index] for index in parser.parse_args().rows):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    result = try_row(Path(tools, "bin/uv"), Path(folder), *row)
                except AssertionError as error:
                    result, failures = f"FAILED: {error}", failures + 1
            print("Python {}, torch {}, {}, {}:".format(*row), result, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
