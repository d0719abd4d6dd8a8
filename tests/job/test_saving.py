"""A job that is told to stop, or that loses a rank, still gets to save what it has."""

import os
import signal

import pytest

import scripts
from scripts import Script

pytestmark = pytest.mark.timeout(100)

# Saving takes longer than the grace that follows a failure. Rank 1 has no handler.
PREEMPTED = """
    def main(rank):
        weight = torch.ones(2, device="xla") * 3
        def save(*_):
            say("saving")
            time.sleep(float(os.environ.get("SAVING_TAKES", 3.5)))
            say("saved", weight.tolist())
            sys.exit()
        if rank == 0:
            signal.signal(signal.SIGTERM, save)
            signal.signal(signal.SIGINT, save)
        say("ready")
        time.sleep(600)

    if __name__ == "__main__":
        torch_xla.launch(main, start_method="fork")
"""


@pytest.mark.parametrize(
    ("number", "reaches"),
    [
        (signal.SIGTERM, "all"),
        (signal.SIGTERM, "launcher"),
        (signal.SIGINT, "all"),
        (signal.SIGTERM, "ranks"),
    ],
)
def test_a_handler_runs_once_and_to_its_end(number, reaches, tmp_path):
    with Script(scripts.write(tmp_path, PREEMPTED), CPU_NUM_DEVICES=2) as job:
        job.wait_for("ready", 2)
        for pid in job.processes():
            if reaches in ("all", "launcher" if pid == job.process.pid else "ranks"):
                os.kill(pid, number)
        assert job.finish(25) == (1 if reaches == "ranks" else -number)
        assert (job.output.count("saving"), job.output.count("saved [3.0, 3.0]")) == (1, 1)


@pytest.mark.parametrize(("limit", "signals"), [(0.5, 1), ("never", 2)])
def test_the_wait_ends_at_its_limit_or_at_a_second_signal(limit, signals, tmp_path):
    variables = {"CPU_NUM_DEVICES": 2, "SAVING_TAKES": 600, "LOCKSTEP_SAVE_TIMEOUT": limit}
    with Script(scripts.write(tmp_path, PREEMPTED), **variables) as job:
        job.wait_for("ready", 2)
        for _ in range(signals):
            job.process.terminate()
            job.wait_for("for rank 0 to finish")
        assert job.finish(20) == -signal.SIGTERM


IN_A_RENDEZVOUS = """
    def main(rank):
        weight = torch.ones(2, device="xla")
        def look(*_):
            say("read", (weight * 5).tolist())
            try:
                xm.rendezvous("inner")
            except RuntimeError as error:
                say(error)
            open(sys.argv[1], "w").close()
        xm.rendezvous("start")
        if rank == 0:
            signal.signal(signal.SIGALRM, look)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
        while rank == 1 and not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
        say(xm.rendezvous("outer", b"!"))

    torch_xla.launch(main)
"""


def test_a_handler_can_read_tensors_during_a_rendezvous(tmp_path):
    script = scripts.write(tmp_path, IN_A_RENDEZVOUS)
    status, output = scripts.run(script, tmp_path / "seen", seconds=30, CPU_NUM_DEVICES=2)
    assert (status, output.count("[b'!', b'!']")) == (0, 2)
    assert "read [5.0, 5.0]" in output
    assert "cannot make a collective call while rendezvous 'outer' waits" in output


SURVIVOR = """
    def main(rank):
        weight = torch.zeros(2, device="xla")
        try:
            for step in range(9):
                if (rank, step) == (1, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                weight += xm.all_reduce("sum", torch.ones(2, device="xla"))
                latest = weight.clone()
                torch_xla.sync(wait=True)
                kept = latest
        except RuntimeError as error:
            time.sleep(3.5)
            say(error, "kept", kept.tolist())

    torch_xla.launch(main)
"""


def test_a_survivor_learns_what_it_has_and_gets_time_to_save_it(tmp_path):
    status, output = scripts.run(scripts.write(tmp_path, SURVIVOR), CPU_NUM_DEVICES=2)
    assert status == 1
    for words in ("rank 1 has died", "All other tensors can still be read", "kept [6.0, 6.0]"):
        assert words in output
