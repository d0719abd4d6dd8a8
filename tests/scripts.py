"""Runs a program as a user would, and watches it from outside."""

import contextlib
import json
import multiprocessing
import os
import runpy
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

PATIENCE_SECONDS = 120
# For a test to which the CPU's machine code is of no concern, as one of an accelerator's programs.
QUICK_COMPILES = {
    "LOCKSTEP_COMPILER_OPTIONS": json.dumps(
        {
            "xla_backend_optimization_level": 0,
            "xla_cpu_use_fusion_emitters": False,
            "xla_cpu_parallel_codegen_split_count": 1,
        }
    )
}

_PRELUDE = """\
import os, signal, sys, time
import torch, torch.distributed as dist
import torch_xla, torch_xla.core.xla_model as xm, torch_xla.runtime as xr
def say(*words): os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


def write(folder, source):
    path = Path(folder, f"script_{secrets.token_hex(4)}.py")
    path.write_text(_PRELUDE + textwrap.dedent(source))
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*options):
    return ["-m", "torch.distributed.run", *options]


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


class Script:
    """`python *argv` with extra variables. Leaving the block kills whatever it has left."""

    def __init__(self, *argv, prefix=(), **variables):
        # Every descendant inherits this, even one whose parent has died.
        self._mark = secrets.token_hex(8)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, sys.executable, *map(str, argv)],
            env=os.environ | {"TEST_MARK": self._mark} | {k: str(v) for k, v in variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        print(self.output)
        self._log.close()

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def processes(self):
        found = []
        for variables in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in variables.read_bytes():
                    found.append(int(variables.parent.name))
        return found

    def wait_for(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count or self.process.poll() is not None)
        assert self.output.count(text) >= count

    def finish(self, seconds=PATIENCE_SECONDS):
        """Returns the exit status, once no process is left."""
        status = self.process.wait(seconds)
        assert wait_until(lambda: not self.processes(), 10), "processes outlived the job"
        return status


def run_fresh(*argv, **variables):
    """Returns the exit status and the output. For a test of start-up, exit or the loader."""
    with Script(*argv, **variables) as script:
        return script.finish(), script.output


def run(*argv, seconds=PATIENCE_SECONDS, **variables):
    """The same in a fork of the warm server, whose ranks are forks too. That spares each process
    seconds of imports. `argv` starts with a script, or with `-m` and a module."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        process = multiprocessing.get_context("forkserver").Process(
            target=_run_as_main, args=([*map(str, argv)], environment, log.name)
        )
        process.start()
        try:
            process.join(seconds)
            assert process.exitcode is not None, "the script did not end"
            assert wait_until(lambda: not _group_of(process), 10), "processes outlived the job"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(output := log.read())
        return process.exitcode, output


def _group_of(leader):
    """Its living members. An orphan may stay a zombie, where process 1 reaps none."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, group, *_ = path.read_text().rpartition(")")[2].split()
            found += [path] * (state != "Z" and int(group) == leader.pid)
    return found


def _run_as_main(argv, environment, log):
    import torch_xla

    os.setpgrp()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    args, _, debug = torch_xla.launch.__defaults__
    torch_xla.launch.__defaults__ = args, "fork", debug
    # A script's own children start as they would from a fresh interpreter.
    multiprocessing.set_start_method(None, force=True)
    if argv[0] == "-m":
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = argv
        sys.path.insert(0, str(Path(argv[0]).parent))
        runpy.run_path(argv[0], run_name="__main__")
