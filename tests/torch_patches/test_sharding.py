"""PyTorch's own sharding works on the device, and matches unsharded training on the CPU."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor as distributed_tensor
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.nn.parallel import DistributedDataParallel

import ranks
import torch_xla
import torch_xla.core.xla_model as xm
from models import assert_close, loss_of, mlp, on_cpu, randn
from torch_xla.debug import metrics


def train(model, optimizer, steps, batches_of):
    for step in steps:
        optimizer.zero_grad()
        losses = [loss_of(model, step, rank) for rank in batches_of]
        (sum(losses) / len(losses)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        torch_xla.sync()


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)


def whole(model):
    assert not metrics.executed_fallback_ops()
    return on_cpu([p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()])


def unsharded(*phases):
    optimizer = adam(model := mlp())
    for steps, batches_of in phases:
        train(model, optimizer, steps, batches_of)
    return list(model.parameters())


def split_by_tensor(mesh):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(mlp().to("xla"), mesh, plan)


def split_by_layer(model, mesh):
    for part in (*(layer for layer in model if list(layer.parameters())), model):
        fully_shard(part, mesh=mesh)
    return model


def tensor_parallel(rank):
    model = split_by_tensor(init_device_mesh("xla", (2,)))
    assert model[0].weight.to_local().shape == (6, 6)
    train(model, adam(model), range(3), [0])
    return whole(model)


def fsdp(rank):
    model = split_by_layer(mlp().to("xla"), init_device_mesh("xla", (2,)))
    train(model, adam(model), range(3), [rank])
    return whole(model)


def both(rank):
    mesh = init_device_mesh("xla", (2, 2), mesh_dim_names=("data", "tensor"))
    model = split_by_layer(split_by_tensor(mesh["tensor"]), mesh["data"])
    train(model, adam(model), range(3), [mesh["data"].get_local_rank()])
    return whole(model)


def zero(rank):
    model = DistributedDataParallel(mlp().to("xla"))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01, eps=1e-3)
    train(model, optimizer, range(3), [rank])
    optimizer.consolidate_state_dict()
    assert rank > 0 or len(optimizer.state_dict()["state"]) == 4
    return whole(model)


@pytest.mark.parametrize(
    ("way", "world_size", "batches_of"),
    [(tensor_parallel, 2, [0]), (fsdp, 2, [0, 1]), (both, 4, [0, 1]), (zero, 2, [0, 1])],
)
def test_against_unsharded_training(way, world_size, batches_of):
    assert_close(ranks.run(way, world_size), [unsharded((range(3), batches_of))] * world_size, 1e-4)


def resume_or_save(rank, folder, resumes):
    mesh = init_device_mesh("xla", (dist.get_world_size(),))
    optimizer = adam(model := split_by_layer(mlp(seed=resumes).to("xla"), mesh))
    if resumes:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    train(model, optimizer, range(2 * resumes, 2 * resumes + 2), [rank])
    if not resumes:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    return whole(model)


def test_a_checkpoint_from_two_ranks_resumes_on_three(tmp_path):
    ranks.run(resume_or_save, 2, tmp_path, 0)
    expected = unsharded((range(2), [0, 1]), (range(2, 4), [0, 1, 2]))
    assert_close(ranks.run(resume_or_save, 3, tmp_path, 1), [expected] * 3, 1e-4)


def peak_megabytes(rank, shards):
    """Of training 192 MB of weights."""
    mesh = init_device_mesh("xla", (2,))
    before = xm.get_memory_info()["bytes_used"]
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False, device="xla") for _ in range(12)))
    model = (
        split_by_layer(model, mesh)
        if shards
        else DistributedDataParallel(model, gradient_as_bucket_view=True)
    )
    optimizer = adam(model)
    for step in range(3):
        optimizer.zero_grad()
        model(randn(4, 2048, seed=step).to("xla")).square().mean().backward()
        optimizer.step()
        torch_xla.sync(wait=True)
    return (xm.get_memory_info()["peak_bytes_used"] - before) >> 20


def test_fsdp_lowers_the_peak_memory():
    sharded, replicated = (max(ranks.run(peak_megabytes, 2, shards)) for shards in (True, False))
    print(f"FSDP2 {sharded} MB, DDP {replicated} MB")
    assert sharded < 0.8 * replicated


def draws(rank):
    """On a mesh of two replicas by two shards. The ranks start from different seeds."""
    mesh = init_device_mesh("xla", (2, 2))
    torch.manual_seed(rank)
    layout = {"device_mesh": mesh, "placements": [Replicate(), Shard(0)]}
    empty = distributed_tensor.empty(5, 8, **layout)
    drawn = [
        empty.clone().uniform_(),
        empty.clone().normal_(generator=torch.Generator("xla").manual_seed(5)),
        distributed_tensor.rand(5, 8, **layout),
        nn.functional.dropout(distributed_tensor.ones(5, 64, **layout)),
    ]
    return on_cpu([each.to_local() for each in drawn])


def test_shards_draw_their_own_numbers_and_replicas_the_same():
    first, second, *replicas = ranks.run(draws, 4)
    assert_close(replicas, [first, second], 0)
    rows = [tuple(row.tolist()) for shard in (*first, *second) for row in shard]
    assert len(set(rows)) == len(rows) == 20


def attend_in_shards(rank):
    mesh = dist.init_device_mesh("xla", (2,))
    whole = [randn(2, 4, 16, 8, seed=seed) for seed in range(3)]

    def attended(inputs, **options):
        inputs = [each.requires_grad_() for each in inputs]
        output = nn.functional.scaled_dot_product_attention(*inputs, **options)
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    for options in ({"attn_mask": randn(16, 16)}, {"is_causal": True}):
        expected = attended([each.clone() for each in whole], **options)
        given = {
            k: distributed_tensor.distribute_tensor(v, mesh) if torch.is_tensor(v) else v
            for k, v in options.items()
        }
        by_heads = [distributed_tensor.distribute_tensor(each, mesh, [Shard(1)]) for each in whole]
        assert_close([each.full_tensor() for each in attended(by_heads, **given)], expected, 1e-4)
    by_positions = [each.to("xla") for each in whole]
    with context_parallel(mesh, buffers=by_positions, buffer_seq_dims=[2] * 3):
        found = attended([each.clone() for each in by_positions], is_causal=True)
    assert_close(context_parallel_unshard(mesh, found, [2] * 4), expected, 1e-4)


def test_attention_is_sharded_by_heads_and_by_positions():
    ranks.run(attend_in_shards, 2)
