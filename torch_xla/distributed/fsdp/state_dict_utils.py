"""Joins the ranks' checkpoints of XlaFullyShardedDataParallel into a plain state dict."""

import collections
import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_xla.distributed.fsdp.shards import unpack


def without_wrappers(key: str) -> str:
    return key.replace("_fsdp_wrapped_module._fpw_module.", "")


def consolidate_sharded_state_dicts(
    state_dict_list: Sequence[Mapping[str, Any]], shard_metadata: Mapping[str, Any]
) -> collections.OrderedDict[str, Any]:
    """The list is in the order of the ranks. Buffers are the first's."""
    if len(state_dict_list) != shard_metadata["world_size"]:
        raise ValueError(
            f"the model has {shard_metadata['world_size']} shards, but {len(state_dict_list)} "
            "state dicts were given"
        )
    joined: collections.OrderedDict[str, Any] = collections.OrderedDict()
    for key, first in state_dict_list[0].items():
        if key not in shard_metadata["shard_info"]:
            joined[without_wrappers(key)] = first
            continue
        names, shapes = zip(*shard_metadata["shard_info"][key], strict=True)
        whole = torch.cat([each[key] for each in state_dict_list])
        for tied, weight in zip(names, unpack(whole, shapes), strict=True):
            joined.update(dict.fromkeys(tied, weight.clone()))
    return joined


def consolidate_sharded_model_checkpoints(
    ckpt_prefix: str | os.PathLike[str],
    ckpt_suffix: str = "*.pth",
    save_path: str | os.PathLike[str] = "",
    save_model: bool = True,
) -> tuple[collections.OrderedDict[str, Any], str | None]:
    """Each file that matches is a dict with a rank's 'model' and 'shard_metadata'.

    Returns the state dict and, with `save_model`, the file that has it under 'model'.
    """
    prefix = os.path.expanduser(ckpt_prefix)  # noqa: PTH111 (a Path would drop a last slash)
    target = os.fspath(save_path) or f"{prefix}_consolidated.pth"
    paths = sorted({*glob.glob(glob.escape(prefix) + ckpt_suffix)} - {target})  # noqa: PTH207
    if not paths:
        raise FileNotFoundError(f"no checkpoint matches {prefix + ckpt_suffix}")
    by_rank: dict[int, Any] = {}
    for path in paths:
        saved = torch.load(path, map_location="cpu", weights_only=False)
        if not isinstance(saved, Mapping) or not {"model", "shard_metadata"} <= saved.keys():
            raise ValueError(f"{path} must be a dict with the keys 'model' and 'shard_metadata'")
        if by_rank.setdefault(rank := saved["shard_metadata"]["rank"], saved) is not saved:
            raise ValueError(f"rank {rank} has more than one checkpoint among {paths}")
    metadata = saved["shard_metadata"]
    if missing := sorted({*range(metadata["world_size"])} - by_rank.keys()):
        raise ValueError(f"the checkpoints of ranks {missing} are not among {paths}")
    joined = consolidate_sharded_state_dicts(
        [by_rank[i]["model"] for i in sorted(by_rank)], metadata
    )
    if not save_model:
        return joined, None
    torch.save({"model": joined}, Path(target).expanduser())
    return joined, target
