"""Programs that run in turns, so that a machine whose speed changes by the second favours none.

Each rank of a program holds a socket to the referee. It writes a byte when it has stopped work, and
sleeps until it reads one.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

TURNS = 16
REFEREE = "BENCHMARK_REFEREE"


@contextlib.contextmanager
def taking_turns() -> Iterator[Callable[[], None]]:
    """Gives a rank the function to call before each of its turns. Alone, it never waits."""
    if REFEREE not in os.environ:
        yield lambda: None
        return
    with socket.socket(socket.AF_UNIX) as referee:
        referee.connect(os.environ[REFEREE])

        def wait() -> None:
            referee.sendall(b".")
            referee.recv(1)

        yield wait
        wait()  # An exit is work too, and must not fall into another's turn.


@dataclass
class Program:
    command: list[str]
    ranks: int = 1
    variables: dict[str, str] = field(default_factory=dict)


class _Player:
    """Starts a program, and lets it run up to its first turn."""

    def __init__(self, program: Program, stack: contextlib.ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.command, self.output, self.errors = program.command, folder / "out", folder / "err"
        self.ranks: list[socket.socket] = []
        address = str(folder / "referee")
        with socket.create_server(address, family=socket.AF_UNIX) as door:
            variables = os.environ | program.variables | {REFEREE: address}
            with self.output.open("w") as output, self.errors.open("w") as errors:
                self.process = stack.enter_context(
                    subprocess.Popen(self.command, env=variables, stdout=output, stderr=errors)
                )
            door.settimeout(1)
            while len(self.ranks) < program.ranks:
                try:
                    self.ranks.append(stack.enter_context(door.accept()[0]))
                except TimeoutError:
                    if self.process.poll() is not None:
                        raise self._failure() from None
        self._await_ranks()

    def play_turn(self) -> None:
        for rank in self.ranks:
            rank.sendall(b".")
        self._await_ranks()

    def finish(self) -> str:
        if self._dismiss():
            raise self._failure()
        return self.output.read_text()

    def _await_ranks(self) -> None:
        if not all(rank.recv(1) for rank in self.ranks):
            raise self._failure()

    def _dismiss(self) -> int:
        for rank in self.ranks:
            rank.close()
        return self.process.wait()

    def _failure(self) -> SystemExit:
        self._dismiss()
        return SystemExit(f"{' '.join(self.command)} failed:\n{self.errors.read_text()}")


def run_in_turns(programs: Sequence[Program]) -> list[str]:
    """Returns what each printed. Only one runs at any time, during its start and exit too."""
    with contextlib.ExitStack() as stack:
        players = [_Player(program, stack) for program in programs]
        for _ in range(TURNS):
            for player in players:
                player.play_turn()
        return [player.finish() for player in players]
