"""One script behaves the same however its ranks are started."""

import contextlib
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ranks
import scripts
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
from scripts import Script

LISTENING = "0A"  # As /proc/net/tcp writes it.

SUMS = """
    def main(index, number):
        before = xm.all_reduce("sum", torch.tensor(number, device="xla")).item()
        dist.init_process_group("xla", init_method="xla://")
        dist.all_reduce(x := torch.tensor(index + 1, device=torch_xla.device()))
        total = x.item()
        if os.environ.get("TORCHELASTIC_RESTART_COUNT") != "0":
            say("rank", index, dist.get_rank(), os.environ["RANK"], "sums", before, total)
        elif index == 1:
            raise ValueError("the first attempt")
        dist.barrier(dist.new_group(backend="gloo"))
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch_xla.launch(main, (int(sys.argv[1]),), *sys.argv[2:])
"""


def assert_sums(output, number):
    assert sorted(re.findall(r"rank \d \d \d sums.*", output)) == [
        f"rank {rank} {rank} {rank} sums {2 * number} 3" for rank in range(2)
    ]


def test_two_jobs_at_once_with_spawn_and_fork(tmp_path):
    script, same = scripts.write(tmp_path, SUMS), {"CPU_NUM_DEVICES": 2, "MASTER_PORT": 12355}
    with Script(script, 10, "spawn", **same) as first, Script(script, 20, "fork", **same) as second:
        assert (first.finish(), second.finish()) == (0, 0)
        assert_sums(first.output, 10)
        assert_sums(second.output, 20)


def test_torchrun_with_a_restart(tmp_path):
    options = "--nproc-per-node=2", "--max-restarts=1", f"--master-port={scripts.free_port()}"
    status, output = scripts.run_fresh(
        *scripts.torchrun(*options), scripts.write(tmp_path, SUMS), 5
    )
    assert status == 0
    assert "ValueError: the first attempt" in output
    assert_sums(output, 5)


def test_ranks_started_by_hand(tmp_path):
    script = scripts.write(tmp_path, SUMS)
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": scripts.free_port()}
    with (
        Script(script, 4, RANK=1, **common) as second,
        Script(script, 4, RANK=0, **common) as first,
    ):
        assert (first.finish(), second.finish()) == (0, 0)
        assert_sums(first.output + second.output, 4)


def with_explicit_rank(rank, store):
    dist.init_process_group("xla", init_method=store.as_uri(), rank=rank, world_size=2)
    dist.all_reduce(x := torch.tensor(rank + 1, device="xla"))
    assert (x.item(), xm.all_gather(x).tolist(), xm.get_ordinal()) == (3, [3, 3], rank)


def test_a_process_group_with_explicit_ranks_and_no_variables(tmp_path):
    torch.multiprocessing.start_processes(
        with_explicit_rank, (tmp_path / "store",), 2, start_method="forkserver"
    )


def with_env_store(rank):
    dist.init_process_group("xla", init_method="env://")
    dist.all_reduce(x := torch.ones((), device="xla"))
    return x.item()


def test_the_env_init_method():
    assert ranks.run(with_env_store, 2, group=False) == [2, 2]


def test_a_parent_may_train_on_the_cpu_fork_use_the_device_and_launch_again(tmp_path):
    source = """
        import torch_xla.distributed.xla_multiprocessing as xmp

        def main(rank):
            x = torch.ones(1 << 20).mul(2)[:1].to("xla").requires_grad_()
            (x * x).sum().backward()
            say("total", xm.all_reduce("sum", x.grad).item())

        if __name__ == "__main__":
            torch.set_num_threads(2)
            torch.ones(1 << 20, requires_grad=True).exp().sum().backward()
            say(torch_xla.devices(), xr.world_size())
            xmp.spawn(main, nprocs=3, start_method="fork")
            xmp.spawn(main, nprocs=1)
            xmp.spawn(main, nprocs=2, start_method="fork")
            if not os.fork():
                try:
                    torch.ones(1, device="xla")
                except RuntimeError as error:
                    say(error)
                sys.exit()
            say("child", os.wait()[1], "RANK" in os.environ)
    """
    status, output = scripts.run_fresh(scripts.write(tmp_path, source))
    assert status == 0
    assert re.findall(r"total (\d+)", output) == ["12"] * 3 + ["4"] + ["8"] * 2
    assert "are started with 'spawn'" in output
    assert "forked after its parent had used it" in output
    assert "child 0 False" in output


def test_a_python_built_for_an_old_glibc(tmp_path):
    lacks = """
    for name in ("memfd_create", "pidfd_open", "copy_file_range"):
        vars(os).pop(name, None)
    """
    status, output = scripts.run_fresh(scripts.write(tmp_path, lacks + SUMS), 3, CPU_NUM_DEVICES=2)
    assert status == 0
    assert_sums(output, 3)


def test_a_missing_main_guard_is_an_error(tmp_path):
    status, output = scripts.run_fresh(scripts.write(tmp_path, "torch_xla.launch(say, ('ran',))"))
    assert status == 1
    assert "__main__" in output
    assert "0 ran" not in output


def threads(rank):
    return torch.get_num_threads()


def test_each_rank_gets_its_share_of_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(7))
    assert ranks.run(threads, 2, group=False) == [3, 3]


def exposure(rank):
    xm.all_reduce("sum", torch.ones(1 << 20, device="xla")).cpu()
    memories, opened = [], set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            opened.add(target := str(descriptor.readlink()))
            if "memfd:lockstep" in target:
                memories.append(descriptor.stat())
    tables = "".join(table.read_text() for table in Path("/proc/self/net").glob("tcp*"))
    rows = [line.split() for line in tables.splitlines()]
    addresses = [row[1] for row in rows if row[3] == LISTENING and f"socket:[{row[9]}]" in opened]
    dist.barrier()
    return addresses, memories, "/dev/shm" in Path("/proc/self/maps").read_text()


def test_a_job_on_one_host_is_private_and_small():
    results = ranks.run(exposure, 2)
    for addresses, memories, uses_dev_shm in results:
        assert (addresses, uses_dev_shm) == ([], False)
        assert {memory.st_mode & 0o777 for memory in memories} == {0o600}
        assert sum(512 * memory.st_blocks for memory in memories) < 2 << 20


@pytest.mark.parametrize(
    ("variables", "pattern"),
    [
        ({"CPU_NUM_DEVICES": "0"}, "CPU_NUM_DEVICES is '0'"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is '2', but must be .* from 0 to 1"),
        ({"RANK": "0", "WORLD_SIZE": "many"}, "WORLD_SIZE is 'many'"),
    ],
)
def test_bad_variables_are_named(variables, pattern, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=pattern):
        torch_xla.launch(print)


def test_a_bad_count_is_named():
    with pytest.raises(ValueError, match=r"nprocs .* but is 0"):
        xmp.spawn(print, nprocs=0)
