"""Two hosts of two ranks, as network namespaces that are joined by a virtual cable."""

import contextlib
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

import scripts
from scripts import Script

ADDRESSES = ("192.0.2.1", "192.0.2.2")
TESTS = Path(__file__).parents[1]


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


def cannot_run(reason):
    """CI must not pass without these tests."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        cannot_run("network namespaces need the `ip` command, from iproute2")
    names = [f"lockstep-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                "cable",
                "type",
                "veth",
                "peer",
                "cable",
                "netns",
                names[1],
            )
        except subprocess.CalledProcessError as error:
            cannot_run(f"this user may not make network namespaces: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def on_host(name, *argv, **variables):
    prefix = "ip", "netns", "exec", name, "env", "--unset=GLOO_SOCKET_IFNAME"
    return Script(*argv, prefix=prefix, PYTHONPATH=TESTS, **variables)


@contextlib.contextmanager
def under_torchrun(hosts, script):
    options = "--nnodes=2", "--nproc-per-node=2", f"--master-addr={ADDRESSES[0]}"
    commands = [scripts.torchrun(*options, f"--node-rank={index}", script) for index in range(2)]
    with on_host(hosts[0], *commands[0]) as first, on_host(hosts[1], *commands[1]) as second:
        yield first, second


@contextlib.contextmanager
def by_hand(hosts, script):
    """With nothing to say which ranks share a host, and no launcher to end them."""
    with contextlib.ExitStack() as stack:
        common = {"WORLD_SIZE": 4, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": 29500}
        yield [
            stack.enter_context(on_host(hosts[i // 2], script, RANK=i, **common)) for i in range(4)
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
        dist.all_reduce(x := torch.ones(100_000, device="xla"), group=group)
        assert x.min().item() == 4
        if step == 2:
            say("running as local rank", xr.local_ordinal(), "of", xr.local_process_count())
"""


def test_a_cut_link_times_out_on_every_rank(hosts, tmp_path):
    with by_hand(hosts, scripts.write(tmp_path, LOOP % 8)) as ranks:
        for index, rank in enumerate(ranks):
            rank.wait_for(f"running as local rank {index % 2} of 2")
        ip("-n", hosts[1], "link", "set", "cable", "down")
        for index, rank in enumerate(ranks):
            assert rank.finish(60) == 1
            assert f"because rank {2 if index < 2 else 0} did not arrive" in rank.output


def test_a_death_on_another_host_is_named(hosts, tmp_path):
    with by_hand(hosts, scripts.write(tmp_path, LOOP % 600)) as ranks:
        for rank in ranks:
            rank.wait_for("running")
        ranks[2].process.kill()
        for rank in (ranks[0], ranks[1], ranks[3]):
            assert rank.finish(30) == 1
            assert "all_reduce(sum) of f32[100000]" in rank.output
            assert "rank 2 has died" in rank.output
