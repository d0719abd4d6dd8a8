"""Runs clang-tidy on every file of the given builds that has not passed before as it now stands."""

import argparse
import concurrent.futures
import functools
import hashlib
import importlib.metadata
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INCLUDED_FROM = ROOT / "csrc", ROOT / "tests/cpp"
# What is for the compiler alone.
NOT_FLAGS = re.compile(r" -include \S+cmake_pch.hxx| -o \S+| -c \S+")
HAS_PRECOMPILED_HEADER = "-Winvalid-pch"

Command = tuple[Path, tuple[str, ...]]


def commands_of(builds: list[Path]) -> list[Command]:
    """The largest files come first, so that the workers finish together."""
    found = {
        (Path(entry["file"]), tuple(shlex.split(NOT_FLAGS.sub("", entry["command"]))[1:]))
        for build in builds
        for entry in json.loads((build / "compile_commands.json").read_text())
        if "cmake_pch" not in entry["file"]
    }
    return sorted(found, key=lambda command: -command[0].stat().st_size)


@functools.cache
def digest_of(path: Path) -> str:
    """Covers the file and all of the project's that it includes."""
    text = path.read_text()
    headers = (
        next(folder / name for folder in (path.parent, *INCLUDED_FROM) if (folder / name).exists())
        for name in re.findall(r'(?m)^#include "(.*)"', text)
    )
    return hashlib.sha256("".join([text, *map(digest_of, headers)]).encode()).hexdigest()


@functools.cache
def surroundings() -> list[str]:
    """The checks, and the versions of the tool and of every other header's owner."""
    compiler = subprocess.run(["c++", "--version"], capture_output=True, text=True, check=True)
    versions = map(importlib.metadata.version, ("clang-tidy", "torch", "xla-cpu-pjrt"))
    return [(ROOT / ".clang-tidy").read_text(), compiler.stdout, sys.version, *versions]


def module_flags(builds: list[Path], folder: Path) -> list[str]:
    """Stands for GCC's precompiled header, which clang cannot read. Parsing torch's headers again
    for each file would be half of the time."""
    (header,) = (each for build in builds for each in build.glob("CMakeFiles/*/cmake_pch.hxx"))
    copy = shutil.copy(header, folder)
    (folder / "torch.modulemap").write_text(f'module torch {{ header "{copy}" export * }}')
    return [
        "-fmodules",
        "-fno-implicit-module-maps",
        f"-fmodule-map-file={folder}/torch.modulemap",
        f"-fmodules-cache-path={folder}",
        f"--include={copy}",
    ]


def check(command: Command, passed: Path, module: list[str]) -> str | None:
    """Returns clang-tidy's complaints, or None if it did not have to run."""
    path, flags = command
    key = repr((str(path), flags, digest_of(path), surroundings())).replace(str(ROOT), "")
    record = passed / hashlib.sha256(key.encode()).hexdigest()
    if record.exists():
        return None
    if HAS_PRECOMPILED_HEADER in flags:
        flags += tuple(module)
    done = subprocess.run(
        ["clang-tidy", "--quiet", path, "--", *flags], capture_output=True, text=True
    )
    if done.returncode:
        return f"{done.stdout}{done.stderr}{path} has failed\n"
    record.touch()
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="+", type=Path)
    parser.add_argument("--passed", type=Path, required=True, help="a folder that remembers them")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    args.passed.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(args.jobs) as pool,
    ):
        module = module_flags(args.builds, Path(folder))
        commands = commands_of(args.builds)
        results = list(pool.map(lambda each: check(each, args.passed, module), commands))
    complaints = [each for each in results if each]
    print(*complaints, sep="", end="")
    print(f"clang-tidy: {len(results)} files, {results.count(None)} known, {len(complaints)} bad")
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
