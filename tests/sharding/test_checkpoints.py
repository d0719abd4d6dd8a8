"""Checkpoints that change their mesh, and their manager."""

import os
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.experimental.distributed_checkpoint as xc
from meshes import in_spmd_mode, mesh, shard_shapes, sharded
from models import assert_close, loss_of, mlp, randn

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def job(seed, grid=None, spec=()):
    model = mlp(seed).to("xla" if grid else "cpu")
    for layer in model[::2] if grid else ():
        xs.mark_sharding(layer.weight, grid, spec)
    return model, torch.optim.AdamW(model.parameters(), 0.02)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        torch_xla.sync()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@in_spmd_mode
def test_a_run_resumes_on_another_mesh_and_opens_on_the_cpu(tmp_path):
    manager = xc.CheckpointManager(tmp_path, save_interval=2)
    model, optimizer = job(0, mesh(a=4), ("a", None))
    assert manager.save_async(2, train(model, optimizer, range(2)))
    train(model, optimizer, [9])
    manager.join()
    stored = dcp.FileSystemReader(tmp_path / "2").read_metadata().state_dict_metadata
    assert [tuple(each.sizes) for each in stored["model.2.weight"].chunks] == [(1, 12)] * 3
    plain = {"model": mlp(1).state_dict()}
    dcp.load(plain, checkpoint_id=tmp_path / "2")
    assert_close(plain["model"], train(*job(0), range(2))["model"])

    model, optimizer = job(1, mesh((3, 1, 2, 0), a=2, b=2), ("b", "a"))
    state = train(model, xc.prime_optimizer(optimizer), ())
    assert_close(state["model"], mlp(1).state_dict(), 0)
    manager.restore(2, state)
    optimizer.load_state_dict(state["optimizer"])
    assert_close(train(model, optimizer, range(2, 4))["model"], train(*job(0), range(4))["model"])
    assert shard_shapes(optimizer.state[model[2].weight]["exp_avg"]) == {(2, 6)}


@in_spmd_mode
def test_the_manager_keeps_the_latest_whole_ones_and_saves_on_sigterm(tmp_path):
    manager = xc.CheckpointManager(tmp_path / "new [1]", save_interval=10, max_to_keep=2)
    state = {"x": sharded(randn(4), mesh(a=4), "a"), "step": 0}
    saved = [manager.save(step, state | {"step": step}) for step in (0, 5, 10, 20, 20)]
    assert saved == [True, False, True, True, True]
    (tmp_path / "new [1]" / "30").mkdir()
    os.kill(os.getpid(), signal.SIGTERM)
    assert [manager.save(step, state | {"step": step}) for step in (23, 24)] == [True, False]
    assert manager.reached_preemption(24)
    later = xc.CheckpointManager(tmp_path / "new [1]", 10)
    assert later.all_steps() == [20, 23]
    later.restore(23, state)
    assert_close(state, {"x": randn(4), "step": 23})
    with pytest.raises(FileNotFoundError, match=r"step 30, only those of \[20, 23\]"):
        later.restore(30, state)
