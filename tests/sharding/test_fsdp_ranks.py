"""XlaFullyShardedDataParallel on two ranks, against one CPU that has both ranks' batches."""

import functools

import pytest
import torch
from torch import nn

import ranks
import torch_xla
import torch_xla.core.xla_model as xm
from models import assert_close, compiles, loss_of, seeded
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp import wrap

FSDP = fsdp.XlaFullyShardedDataParallel
EACH_LINEAR = functools.partial(wrap.lambda_auto_wrap_policy, lambda_fn=lambda m: "out" in repr(m))
VARIANTS = {
    "plain": {},
    "flat": {"flatten_parameters": True, "disable_reshard_on_root": False},
    "rows": {"shard_param_on_dim_0": True, "auto_wrap_policy": EACH_LINEAR},
    "recomputed": {
        "auto_wrap_policy": functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=30),
        "auto_wrapper_callable": lambda m, **options: FSDP(fsdp.checkpoint_module(m), **options),
    },
}


def network():
    twice = nn.Linear(12, 12)
    layers = nn.Linear(6, 12), nn.LayerNorm(12), twice, nn.Tanh(), twice, nn.Linear(12, 3)
    model = seeded(nn.Sequential(*layers))
    model[5].bias.requires_grad_(False)
    return model


def train(model, losses, clip):
    optimizer, norms, counts = torch.optim.Adam(model.parameters(), 0.02, eps=1e-4), [], []
    for step in range(0, 8, 2):
        optimizer.zero_grad()
        for batch in step, step + 1:
            losses(batch).backward()
        norms.append(clip(0.5))
        optimizer.step()
        torch_xla.sync()
        counts.append(compiles())
    assert counts[-1] == counts[-2]
    return [each.item() for each in norms]


def train_sharded(rank, folder):
    norms = {}
    for name, options in VARIANTS.items():
        model = FSDP(network(), **options)
        norms[name] = train(model, lambda i, m=model: loss_of(m, i, rank), model.clip_grad_norm_)
        saved = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
        xm.save(saved, folder / f"{name}-{rank}.pth", master_only=False)
    return norms


@pytest.mark.timeout(120)
def test_training_and_the_joined_checkpoints_match(tmp_path):
    model = network()
    norms = train(
        model,
        lambda batch: (loss_of(model, batch, 0) + loss_of(model, batch, 1)) / 2,
        functools.partial(nn.utils.clip_grad_norm_, [*model.parameters()]),
    )
    found = ranks.run(train_sharded, 2, tmp_path, group=False)
    assert_close(found, [dict.fromkeys(VARIANTS, norms)] * 2, 1e-4)
    for name in VARIANTS:
        _, path = fsdp.consolidate_sharded_model_checkpoints(tmp_path / name, "-*.pth")
        assert_close(dict(torch.load(path)["model"]), dict(model.state_dict()), 1e-4)
    own = torch.load(tmp_path / "rows-1.pth")["model"].values()
    assert [each.shape[0] for each in own if each.dim() == 2] == [6, 6, 6, 2]
    (tmp_path / "flat-0.pth").unlink()
    with pytest.raises(ValueError, match=r"ranks \[0\] are not among"):
        fsdp.consolidate_sharded_model_checkpoints(tmp_path / "flat", "-*.pth")


def test_a_tie_between_wrappers_is_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=r"Linear\.weight is tied"):
        FSDP(model, auto_wrap_policy=wrap.always_wrap_policy)


def test_a_module_from_the_meta_device_computes_in_sixteen_bits():
    model = FSDP(nn.Linear(4, 2, device="meta"), compute_dtype=torch.bfloat16)
    y = model(torch.ones(3, 4, device="xla"))
    y.sum().backward()
    weight, _ = model.parameters()
    assert (y.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert weight.grad[:9].tolist() == [3] * 8 + [0]
