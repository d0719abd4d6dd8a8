"""The benchmark's ratios are fair only if its programs never run at once."""

import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PLAYER = """
import os, sys, harness
name, log, ranks, fails_at = sys.argv[1:]
fails_at = int(fails_at)
child = os.fork() if ranks == "2" else 0
def step(i):
    assert i != fails_at, f"{name} broke"
    with open(log, "a") as file:
        file.write(name)
    return 0.0
result = harness.time_steps(step, 2 * harness.TURNS)
if child:
    os.waitpid(child, 0)
else:
    print(name, len(result["turn_step_ms"]))
"""

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def turns(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return __import__("turns")


def player(turns, name, log, ranks=1, fails_at=-1):
    command = [sys.executable, "-c", PLAYER, name, str(log), str(ranks), str(fails_at)]
    return turns.Program(command, ranks, {"PYTHONPATH": str(BENCHMARKS)})


def test_programs_warm_up_alone_and_then_alternate(turns, tmp_path):
    log = tmp_path / "log"
    outputs = turns.run_in_turns([player(turns, "a", log), player(turns, "b", log, ranks=2)])
    assert log.read_text() == "aaa" + "bbb" * 2 + ("aa" + "bb" * 2) * turns.TURNS
    assert outputs == [f"a {turns.TURNS}\n", f"b {turns.TURNS}\n"]


@pytest.mark.parametrize(
    ("fails_at", "error"), [(0, "b broke"), (9, "b broke"), ("never", "ValueError")]
)
def test_a_program_that_fails_ends_the_run_with_its_error(turns, tmp_path, fails_at, error):
    log = tmp_path / "log"
    with pytest.raises(SystemExit, match=f"failed:\n(.|\n)*{error}"):
        turns.run_in_turns([player(turns, "a", log), player(turns, "b", log, fails_at=fails_at)])
