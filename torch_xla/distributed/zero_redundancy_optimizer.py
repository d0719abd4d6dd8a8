"""ZeRO-1 without DDP: it averages the gradients, and each rank updates a share of the rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_xla._device import ranks
from torch_xla._training import collectives

Groups = list[list[int]] | None
# A weight, and this rank's shard of it.
Pair = tuple[Tensor, Tensor]

# A call costs more than copying a weight of this many elements into a message and out of it.
_MOST_JOINED = 1 << 16
_MOST_IN_MESSAGE = 64


def _messages(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """Those that have gradients: each large weight alone, and the small ones of a dtype together.

    A missing gradient splits its message, so that ranks which differ there get an error.
    """
    batches: dict[object, list[Pair]] = {}
    for place, (weight, shard) in enumerate(pairs):
        is_joined = weight.requires_grad and weight.numel() <= _MOST_JOINED
        key = (weight.dtype, place // _MOST_IN_MESSAGE) if is_joined else place
        batches.setdefault(key, []).append((weight, shard))
    for batch in batches.values():
        active = [pair for pair in batch if pair[0].grad is not None]
        yield from [batch] if len(active) == len(batch) else ([pair] for pair in active)


class ZeroRedundancyOptimizer(Optimizer):
    """Gradients are clipped to `max_norm`, by default 1, unless `grad_clipping` is off.

    The options for buckets, layouts and hooks change nothing, since a step is one program.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        pin_layout: bool = True,
        sharding_groups: Groups = None,
        grad_norm_groups: Groups = None,
        lazy_init: bool = False,
        bucket_cap_mb_all_gather: int = 0,
        bucket_cap_mb_reduce_scatter: int = 0,
        use_grad_acc_hook: bool = False,
        save_master_weights: bool = False,
        higher_cc_precision: bool = False,
        **defaults: Any,
    ) -> None:
        super().__init__(params, defaults)
        self.optimizer_class = optimizer_class
        self.optimizer_dtype = optimizer_dtype or torch.float32
        self.grad_clipping = grad_clipping
        self.max_norm = 1.0 if max_norm is None else max_norm
        self.sharding_groups = sharding_groups
        self.grad_norm_groups = grad_norm_groups
        self.save_master_weights = save_master_weights
        self.higher_cc_precision = higher_cc_precision
        self.grad_norm: Tensor | None = None
        self.inited = False
        if not lazy_init:
            self.init_zero()

    def init_zero(self) -> None:
        self.global_rank, self.global_world_size = ranks.rank(), ranks.world_size()
        groups = self.sharding_groups or [list(range(self.global_world_size))]
        own = next((group for group in groups if self.global_rank in group), None)
        if own is None:
            raise ValueError(f"rank {self.global_rank} is in none of the sharding_groups {groups}")
        self.local_rank, self.local_world_size = own.index(self.global_rank), len(own)
        self.base_optimizer = self.optimizer_class(
            [self._sharded(group) for group in self.param_groups], **self.defaults
        )
        for group, base in zip(self.param_groups, self.base_optimizer.param_groups, strict=True):
            group.update(base | group)
        self.inited = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if getattr(self, "inited", False):
            self.base_optimizer.add_param_group(self._sharded(self.param_groups[-1]))

    def _sharded(self, group: dict[str, Any]) -> dict[str, Any]:
        rows = (self._own_rows(each.detach()) for each in group["params"])
        shards = (each.to(self.optimizer_dtype, copy=True) for each in rows)
        return group | {"params": [torch.nn.Parameter(each) for each in shards]}

    def _padded(self, tensor: Tensor) -> Tensor:
        rows = torch.atleast_1d(tensor)
        missing = -rows.size(0) % self.local_world_size
        return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]) if missing else rows

    def _own_rows(self, tensor: Tensor) -> Tensor:
        rows = self._padded(tensor)
        count = rows.size(0) // self.local_world_size
        return rows.narrow(0, self.local_rank * count, count)

    def _pairs(self) -> Iterator[Pair]:
        for group, base in zip(self.param_groups, self.base_optimizer.param_groups, strict=True):
            yield from zip(group["params"], base["params"], strict=True)

    def _follow_options(self) -> None:
        """A scheduler, or a loaded state, changes those of this optimizer."""
        for group, base in zip(self.param_groups, self.base_optimizer.param_groups, strict=True):
            base.update(group | {"params": base["params"]})

    def _follow_weight(self, weight: Tensor, shard: Tensor) -> None:
        """The shard may be more precise, but gives way if the program has set the weight."""
        rows = self._own_rows(weight)
        if rows.dtype != shard.dtype:
            rows = torch.where(shard.to(rows.dtype) == rows, shard, rows)
        shard.copy_(rows)

    def _sum_gradients(self, message: list[Pair]) -> Tensor:
        """For this rank's shards, end to end."""
        count = self.local_world_size
        sent = torch.cat(
            [
                self._padded(cast(Tensor, weight.grad)).reshape(count, shard.numel())
                for weight, shard in message
            ],
            1,
        )
        if self.higher_cc_precision:
            sent = sent.to(self.optimizer_dtype)
        own: Tensor = collectives.reduce_scatter("sum", sent, 1, 0, count, self.sharding_groups)
        return own[0].to(self.optimizer_dtype)

    def _factor(self, sums: list[Tensor]) -> Tensor | float:
        """What averages and clips those, in one pass."""
        share = 1 / self.local_world_size
        if not self.grad_clipping or not sums:
            return share
        squares = torch.stack([(each.float() * share).square().sum() for each in sums]).sum()
        for groups in (self.sharding_groups, *filter(None, [self.grad_norm_groups])):
            squares = collectives.all_reduce("sum", squares, groups=groups)
        self.grad_norm = squares.sqrt()
        return share * (self.max_norm / (self.grad_norm + 1e-6)).clamp(max=1)

    def _gather_weights(self, message: list[Pair]) -> None:
        sent = torch.cat([shard.flatten() for _, shard in message]).to(message[0][0].dtype)
        whole = collectives.all_gather(sent[None], groups=self.sharding_groups)
        parts = whole.split([shard.numel() for _, shard in message], 1)
        for (weight, shard), padded in zip(message, parts, strict=True):
            rows = (
                padded if padded.numel() == weight.numel() else padded.flatten()[: weight.numel()]
            )
            weight.copy_(rows.reshape(weight.shape))
            shard.grad = None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if not self.inited:
            raise RuntimeError("with lazy_init=True, call init_zero() before the first step")
        with torch.enable_grad():
            loss = closure() if closure else None
        self._follow_options()
        messages = list(_messages(self._pairs()))
        sums = [self._sum_gradients(message) for message in messages]
        factor = self._factor(sums)
        for message, joined in zip(messages, sums, strict=True):
            parts = joined.split([shard.numel() for _, shard in message])
            for (weight, shard), part in zip(message, parts, strict=True):
                self._follow_weight(weight, shard)
                shard.grad = part.view(shard.shape) * factor
        self._step_shards(**kwargs)
        for message in messages:
            self._gather_weights(message)
        return loss

    def _step_shards(self, **kwargs: Any) -> None:
        """Past the wrapper that runs the global hooks, since the step has not ended yet."""
        type(self.base_optimizer).step.__wrapped__(self.base_optimizer, **kwargs)  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        """This rank's share. Each rank saves and loads its own."""
        state = super().state_dict()
        state["base_state"] = self.base_optimizer.state_dict()["state"]
        state["shape_info"] = dict(enumerate(weight.shape for weight, _ in self._pairs()))
        if self.save_master_weights:
            shards = (shard.detach() for _, shard in self._pairs())
            state["sharded_master_weights"] = dict(enumerate(shards))
        return state

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        base = self.base_optimizer.state_dict() | {"state": state_dict["base_state"]}
        self.base_optimizer.load_state_dict(base)
        self._follow_options()
        shards = [shard for _, shard in self._pairs()]
        for index, saved in state_dict.get("sharded_master_weights", {}).items():
            shards[index].copy_(saved)
