"""Jobs on several hosts, which are network namespaces."""

import contextlib
import os
import re
import runpy
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

import scripts
from models import assert_close
from scripts import Script

TESTS = Path(__file__).parents[1]
ELASTIC = TESTS.parent / "examples" / "elastic.py"
network = runpy.run_path(str(TESTS.parent / "benchmarks" / "network.py"))


def cannot_run(reason):
    """CI must not pass without these tests."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        cannot_run("network namespaces need the `ip` command, from iproute2")
    with contextlib.ExitStack() as cleanup:
        try:
            made = cleanup.enter_context(network["hosts"](3))
        except subprocess.CalledProcessError as error:
            cannot_run(f"this user may not make network namespaces: {error.stderr.strip()}")
        yield made


def on_host(host, *argv, **variables):
    return Script(*argv, prefix=host.prefix, PYTHONPATH=TESTS, **variables)


@contextlib.contextmanager
def under_torchrun(hosts, script):
    options = "--nnodes=2", "--nproc-per-node=2", f"--master-addr={hosts[0].address}"
    commands = [scripts.torchrun(*options, f"--node-rank={index}", script) for index in range(2)]
    with on_host(hosts[0], *commands[0]) as first, on_host(hosts[1], *commands[1]) as second:
        yield first, second


@contextlib.contextmanager
def by_hand(hosts, *argv, layout=(0, 0, 1, 2)):
    """With nothing to say which ranks share a host, and no launcher to end them."""
    with contextlib.ExitStack() as stack:
        common = {"WORLD_SIZE": len(layout), "MASTER_ADDR": hosts[0].address, "MASTER_PORT": 29500}
        yield [
            stack.enter_context(on_host(hosts[host], *argv, RANK=i, **common))
            for i, host in enumerate(layout)
        ]


@pytest.mark.long
def test_collectives_and_ddp_span_hosts(hosts, tmp_path):
    source = """
        from collectives import test_collective_table, test_ddp
        from training import test_xla_model
        from models import assert_close

        def main(local_rank):
            dist.init_process_group("xla", init_method="xla://")
            rank = dist.get_rank()
            assert (xr.host_index(), local_rank) == divmod(rank, 2)
            policies = [os.sched_getscheduler(int(each)) for each in os.listdir("/proc/self/task")]
            assert policies.count(os.SCHED_BATCH) == 1
            assert os.sched_getscheduler(0) == os.SCHED_OTHER
            os.environ["GLOO_SOCKET_IFNAME"] = "cable"  # For the oracle.
            test_collective_table.check_table(rank, [[0, 1, 2, 3], [1, 2]])
            test_xla_model.meetings(rank)
            assert_close(*test_ddp.on_both_backends(rank, "bucket views"), 1e-4)
            say("passed")

        torch_xla.launch(main)
    """
    with under_torchrun(hosts, scripts.write(tmp_path, source)) as agents:
        assert [agent.finish(250) for agent in agents] == [0, 0]
        assert [agent.output.count("passed") for agent in agents] == [2, 2]


LOOP = """
    import datetime, itertools

    dist.init_process_group("xla", init_method="xla://")
    group = dist.new_group(timeout=datetime.timedelta(seconds=%d))
    for step in itertools.count():
        dist.all_reduce(x := torch.ones(3_000_000, device="xla"), group=group)
        assert x.min().item() == 4
        if step == 2:
            say("running as local rank", xr.local_ordinal(), "of", xr.local_process_count())
"""


@pytest.mark.parametrize("fault", ["cut", "frozen", "killed"])
def test_every_survivor_names_a_lost_host(hosts, tmp_path, fault):
    script = scripts.write(tmp_path, LOOP % (600 if fault == "killed" else 8))
    with by_hand(hosts, script) as ranks:
        for rank, place in zip(ranks, ["0 of 2", "1 of 2", "0 of 1", "0 of 1"], strict=True):
            rank.wait_for(f"running as local rank {place}")
        if fault == "cut":
            hosts[1].ip("link", "set", "cable", "down")
        else:
            ranks[2].process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        cause = "rank 2 has died" if fault == "killed" else "because rank 2 did not arrive"
        for rank in ranks[0], ranks[1], ranks[3]:
            assert rank.finish(60) == 1
            assert "all_reduce(sum) of f32[3000000]" in rank.output
            assert cause in rank.output
            assert f"({hosts[1].address})." in rank.output


# A doomed rank takes its host down within step 25. A host that is alone waits for more.
UNLUCKY = f"""
    sys.path.insert(0, {str(ELASTIC.parent)!r})
    import elastic

    def batch_of(step, batch_of=elastic.batch_of):
        if step == 25 and "DOOMED" in os.environ:
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        return batch_of(step)

    elastic.batch_of = batch_of
    signal.pause() if xr.world_size() == 1 else elastic.main()
"""


def assert_as_unbroken(folder, steps):
    example = runpy.run_path(str(ELASTIC))
    net, optimizer = example["make_job"]()
    for x, y in map(example["batch_of"], range(1, steps + 1)):
        optimizer.zero_grad()
        ((net(x) - y).square().sum() / len(x)).backward()
        optimizer.step()
    saved = {"model": example["make_job"]()[0].state_dict()}
    dcp.load(saved, checkpoint_id=folder / str(steps))
    assert_close(saved["model"], net.state_dict(), 1e-4)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_elastic_job_loses_a_host_and_gains_another(hosts, tmp_path):
    def agent(number, ranks):
        meeting = f"--rdzv-endpoint={hosts[0].address}:29400", "--rdzv-backend=c10d"
        pace = f"--rdzv-conf=is_host={number == 0},last_call_timeout=1,keep_alive_interval=2"
        options = "--nnodes=1:3", "--max-restarts=3", f"--local-addr={hosts[number].address}"
        job = script, f"--checkpoints={tmp_path}", "--steps=40", "--save-every=10"
        argv = scripts.torchrun(*meeting, pace, *options, f"--nproc-per-node={ranks}", *job)
        doom = {"DOOMED": 1} if number == 1 else {}
        return on_host(hosts[number], *argv, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, **doom)

    script = scripts.write(tmp_path, UNLUCKY)
    with agent(0, 1) as first, agent(1, 1) as second:
        assert second.process.wait(200) == -signal.SIGKILL
        with agent(2, 2) as third:
            assert [first.finish(200), third.finish()] == [0, 0]
            assert re.search(r"3 rank\(s\) go on from step [12]0", first.output + third.output)
    assert_as_unbroken(tmp_path, 40)


ANNOUNCING = f"""
    sys.path.insert(0, {str(ELASTIC.parent)!r})
    import elastic

    def batch_of(step, batch_of=elastic.batch_of):
        if step == 1:
            say("in the loop")
        return batch_of(step)

    elastic.batch_of = batch_of
    elastic.main()
"""


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_sigterm_on_one_host_saves_the_step_of_all(hosts, tmp_path):
    options = f"--checkpoints={tmp_path}", "--steps=100000", "--save-every=100000"
    with by_hand(hosts, scripts.write(tmp_path, ANNOUNCING), *options, layout=(0, 1)) as ranks:
        ranks[1].wait_for("in the loop")  # Before that, it may not be listening for the signal.
        ranks[1].process.terminate()
        assert [rank.finish() for rank in ranks] == [1, 1]
        (step,) = {re.search(r"has saved step (\d+)", rank.output)[1] for rank in ranks}
    assert_as_unbroken(tmp_path, int(step))
