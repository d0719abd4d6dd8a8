"""The CUDA plugin's compiler, for a GPU that is only described."""

import contextlib
import dataclasses
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from torch_xla._extension import _C
from torch_xla._plugins import cuda
from torch_xla._plugins.described import Card
from torch_xla._settings import choices, environment

# Older plugins accept any call of cuDNN unseen, and newer versions of cuDNN want a device.
_PACKAGES = ("jax-cuda13-plugin[with-cuda]==0.12.1", "nvidia-cudnn-cu13==9.23.2.1")
_PLUGIN = "jax_plugins/xla_cuda13/xla_cuda_plugin.so"
_OWN = Path(_C.__file__).with_name("offline")
_WITHOUT_DEVICE: environment.Options = {
    # Tuning runs kernels.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS",
    "xla_dump_hlo_as_text": True,
}


class CompileError(RuntimeError):
    pass


@dataclasses.dataclass(frozen=True)
class Compiled:
    # In bytes.
    arguments: int
    outputs: int
    aliased: int
    temporaries: int
    # Optimised, and in the order of its launches.
    hlo: str
    # Empty unless the option `xla_dump_emitter_re` asks for it.
    ptx: str

    @property
    def needed_bytes(self) -> int:
        """Beyond its arguments."""
        return self.outputs - self.aliased + self.temporaries


def default_folder() -> Path:
    return choices.user_cache() / "lockstep" / "cuda-compiler"


def is_installed(folder: Path) -> bool:
    return (folder / _PLUGIN).is_file()


def install(folder: Path) -> None:
    """Apart from this Python's packages, as only their libraries are used and torch has others."""
    any_python = "--python-version=3.12", "--only-binary=:all:", "--ignore-requires-python"
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", *any_python]
    command += ["--target", str(folder), *_PACKAGES]
    if subprocess.run(command, check=False).returncode != 0:
        raise RuntimeError(
            f"the GPU's compiler was not installed. This failed: {shlex.join(command)}"
        )


class Compiler:
    """A process that is started again whenever a program has ended it."""

    def __init__(self, card: Card, folder: Path, scratch: Path) -> None:
        plugin, self._scratch = folder / _PLUGIN, scratch
        options = cuda.compiler_options(plugin, [folder / "nvidia"])
        # The core adds this one.
        options |= {"xla_allow_excess_precision": False}
        options |= choices.AtStart.read().compiler_options | _WITHOUT_DEVICE
        words = (f"{k}={str(v).lower() if isinstance(v, bool) else v}" for k, v in options.items())
        self._command = [str(_OWN / "compile_offline"), str(plugin), card.description, *words]
        libraries = ":".join(map(str, [_OWN, *sorted(folder.glob("nvidia/*/lib"))]))
        self._variables = environment.read_all() | cuda.compiler_variables()
        self._variables["LD_LIBRARY_PATH"] = libraries
        self._process: subprocess.Popen[str] | None = None
        self._log = scratch / "log"

    def compile(self, stablehlo: str) -> Compiled:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            (file := Path(folder, "program.mlir")).write_text(stablehlo)
            questions, answers = self._pipes()
            with contextlib.suppress(BrokenPipeError):
                print(file, file=questions, flush=True)
            if not (answer := answers.readline().strip()):
                self.stop()
                last_words = self._log.read_bytes()[-600:].decode(errors="replace")
                raise CompileError(f"the compiler has crashed: {last_words}")
            if answer.startswith("error "):
                raise CompileError(answer.removeprefix("error "))
            dump = max(Path(folder).glob("program/*.program.*after_optimizations.txt"))
            ptx = "".join(each.read_text() for each in dump.parent.glob("*.ptx"))
            arguments, outputs, aliased, temporaries = map(int, answer.split())
            return Compiled(arguments, outputs, aliased, temporaries, dump.read_text(), ptx)

    def _pipes(self) -> tuple[IO[str], IO[str]]:
        if self._process is None:
            with self._log.open("w") as log:
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    self._command,
                    stdin=pipe,
                    stdout=pipe,
                    stderr=log,
                    env=self._variables,
                    text=True,
                )
        assert self._process.stdin
        assert self._process.stdout
        return self._process.stdin, self._process.stdout

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


@contextlib.contextmanager
def for_card(card: Card, folder: Path) -> Iterator[Compiler]:
    with tempfile.TemporaryDirectory() as scratch:
        compiler = Compiler(card, folder.absolute(), Path(scratch))
        try:
            yield compiler
        finally:
            compiler.stop()
