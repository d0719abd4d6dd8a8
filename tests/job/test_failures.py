"""Every failure ends the job with an error that names the rank, the call and the remedy.

The limits on waiting here tell an error from a hang; they do not measure speed.
"""

import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ranks
import scripts
import torch_xla
import torch_xla.core.xla_model as xm
from scripts import Script

pytestmark = pytest.mark.timeout(100)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="xla")


def notes_of(raised):
    return "\n".join([str(raised.value), *getattr(raised.value, "__notes__", [])])


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def one_rank_stops(rank, how):
    xm.all_reduce("sum", ones(4)).cpu()
    if rank == 1:
        if how == "raises":
            raise KeyError("a bad batch")
        if how == "raises something odd":
            raise UnpicklableError("this", "that")
        if how == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "calls exit":
            sys.exit(3)
        if how == "vanishes":
            os._exit(0)
        if how == "has a bad index":
            xm.all_reduce("sum", ones(4)[torch.tensor([0, 1, 2, 9], device="xla")]).cpu()
        return
    total = xm.all_reduce("sum", ones(4)).cpu()
    raise AssertionError(f"the sum came back as {total}")


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("raises", KeyError, ["a bad batch", "Raised in rank 1", "rank 1 has failed: KeyError"]),
        ("raises something odd", RuntimeError, ["UnpicklableError: this and that"]),
        ("is killed", RuntimeError, ["rank 1 was killed by SIGKILL", "rank 1 has died"]),
        ("calls exit", SystemExit, ["3"]),
        ("vanishes", RuntimeError, ["all_reduce(sum) of f32[4]", "rank 1 has died"]),
        ("returns", RuntimeError, ["all_reduce(sum) of f32[4]", "rank 1 has exited", "Join"]),
        ("has a bad index", IndexError, ["index 9 is out of bounds"]),
    ],
)
@pytest.mark.serial
def test_a_rank_stops(how, kind, words):
    with pytest.raises(kind) as raised:
        ranks.run(one_rank_stops, 3, how, group=False)
    for word in words:
        assert word in notes_of(raised)
    assert "the sum came back" not in notes_of(raised)
    if how == "raises":
        assert "in one_rank_stops" in str(raised.value.__cause__)


def one_rank_freezes(rank, call):
    group = dist.new_group(timeout=timedelta(seconds=1))
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    if call == "all_reduce":
        dist.all_reduce(x := ones(2), group=group)
    elif call == "recv":
        dist.recv(x := ones(2), 2, group)
    else:
        dist.monitored_barrier(timeout=timedelta(seconds=1))
    x.cpu()


@pytest.mark.parametrize("call", ["all_reduce", "recv", "barrier"])
@pytest.mark.serial
def test_a_rank_freezes(call):
    with pytest.raises(
        RuntimeError, match=f"{call}.* timed out after 1 s, because .*2 did not arrive"
    ):
        ranks.run(one_rank_freezes, 3, call)


DISAGREEMENTS = {
    "kind": lambda odd: xm.all_gather(ones(4)) if odd else xm.all_reduce("sum", ones(4)),
    "op": lambda odd: xm.all_reduce("max" if odd else "sum", ones(4)),
    "dtype": lambda odd: xm.all_reduce("sum", ones(4, dtype=torch.int32 if odd else torch.float32)),
    "size": lambda odd: xm.all_reduce("sum", ones(300_000 if odd else 1)),
    "shape": lambda odd: xm.all_reduce("sum", ones(2, 3) if odd else ones(3, 2)),
    "late in a list": lambda odd: xm.all_reduce("sum", [ones(1)] * 9 + [ones(1, *[1] * odd)])[0],
    "root": lambda odd: dist.broadcast(torch.ones(1), int(odd)),
    "splits": lambda odd: dist.all_to_all_single(
        torch.ones(3), torch.ones(3), None, [1 + odd, 1 - odd, 1]
    ),
    "tag": lambda odd: xm.rendezvous("this" if odd else "that"),
    "barrier": lambda odd: dist.barrier() if odd else xm.all_reduce("sum", ones(4)),
}


def disagree(rank, about):
    with pytest.raises(RuntimeError, match=r"the ranks disagree, for rank \d"):
        print(DISAGREEMENTS[about](rank == 2))
    with pytest.raises(RuntimeError, match="collectives are over"):
        xm.rendezvous("again")
    assert (ones(2) + 1).tolist() == [2, 2]


@pytest.mark.parametrize("about", DISAGREEMENTS)
def test_a_disagreement_is_an_error_on_every_rank(about):
    ranks.run(disagree, 3, about)


def cost_of_waiting(rank):
    for _ in range(2):
        before = time.process_time()
        time.sleep(1.0 * rank)
        xm.all_reduce("sum", ones(1)).item()
    return time.process_time() - before


@pytest.mark.serial
def test_a_waiting_rank_sleeps():
    assert ranks.run(cost_of_waiting, 2)[0] < 0.25


BLOCKED = """
    class Waits(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * xm.all_reduce("sum", grad).item())

    def main(rank):
        workers = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
        xm.all_reduce("sum", torch.ones((), device="xla")).item()
        say("ready")
        if rank == 1:
            time.sleep(600)
        Waits.apply(torch.ones((), device="xla", requires_grad=True)).backward()

    if __name__ == "__main__":
        torch_xla.launch(main, start_method="fork")
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_to_the_launcher_leaves_nothing(number, tmp_path):
    with Script(scripts.write(tmp_path, BLOCKED), CPU_NUM_DEVICES=2) as job:
        job.wait_for("ready", 2)
        job.process.send_signal(number)
        assert job.finish(20) == -number


def test_ctrl_c_ends_a_wait_within_backward(tmp_path):
    script = scripts.write(tmp_path, BLOCKED)
    common = {"WORLD_SIZE": 2, "MASTER_PORT": scripts.free_port()}
    with Script(script, RANK=0, **common) as waiting, Script(script, RANK=1, **common):
        waiting.wait_for("ready")
        time.sleep(0.5)
        waiting.process.send_signal(signal.SIGINT)
        assert waiting.finish(20) != 0
        assert "KeyboardInterrupt" in waiting.output


def test_a_rank_that_never_starts_is_named(tmp_path):
    script = scripts.write(tmp_path, "torch_xla.launch(say)")
    status, output = scripts.run(
        script, RANK=0, WORLD_SIZE=3, MASTER_PORT=scripts.free_port(), LOCKSTEP_TIMEOUT=1
    )
    assert status == 1
    assert "timed out after 1 s, because ranks 1 and 2 did not arrive" in output


def collective_in_a_child(rank):
    if not os.fork():
        try:
            xm.rendezvous("from a child")
        except RuntimeError as error:
            os._exit(7 if "forked from rank" in str(error) else 1)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    torch_xla.sync()
    return status, xm.rendezvous("from the rank", b"!")


def test_a_forked_child_cannot_pose_as_its_rank():
    assert ranks.run(collective_in_a_child, 2, group=False) == [(7, [b"!"] * 2)] * 2
