"""Each rank keeps a shard of the parameters, and gathers a module's only while that runs."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_xla._compatibility import absent
from torch_xla._device import devices, ranks
from torch_xla._execution import steps
from torch_xla._job import spmd_mode
from torch_xla._training import collectives, nested
from torch_xla._training.wrapper import Wrapper
from torch_xla.distributed.fsdp import wrap
from torch_xla.distributed.fsdp.shards import Gathered, Shard, Sharing, Slot
from torch_xla.distributed.fsdp.state_dict_utils import without_wrappers

__getattr__ = absent.refusing(
    __name__, {"TrainingState apply_to_tensors collect_tensors": "Use torch.utils._pytree."}
)

# Upstream's, which tune how it records and change no value.
_WITHOUT_EFFECT = {
    "optimization_barrier_in_forward",
    "optimization_barrier_in_backward",
    "pin_layout_in_collective_ops",
    "coalesce_all_gather_ops",
    "reduce_scatter_bucket_size_mb",
    "_use_xla_patched_linear",
    "_debug_msg",
    "_debug_print",
}


class _Holder(Wrapper):
    """Clients look for their module two levels down."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._fpw_module = module

    @property
    def module(self) -> nn.Module:
        return self._fpw_module


def _own_modules(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, XlaFullyShardedDataParallel):
        yield module
        for child in module.children():
            yield from _own_modules(child)


def _materialise(module: nn.Module, initialise: Callable[[nn.Module], object] | None) -> None:
    for each in _own_modules(module):
        if not any(x.is_meta for x in (*each.parameters(False), *each.buffers(False))):
            continue
        if initialise:
            initialise(module)
            return
        if not hasattr(each, "reset_parameters"):
            raise ValueError(
                f"{type(each).__name__} is on the meta device and has no reset_parameters. Pass "
                "param_init_fn."
            )
        each.to_empty(device=devices.device(), recurse=False).reset_parameters()  # type: ignore[operator]


def _slots_in(module: nn.Module) -> dict[nn.Parameter, list[Slot]]:
    slots: dict[nn.Parameter, list[Slot]] = {}
    for each in dict.fromkeys(_own_modules(module)):
        for name, weight in each.named_parameters(recurse=False, remove_duplicate=False):
            if hasattr(weight, "_is_sharded"):
                raise ValueError(
                    f"{type(each).__name__}.{name} is tied to a parameter that another FSDP "
                    "wrapper has sharded. Leave both within one wrapper."
                )
            slots.setdefault(weight, []).append((each, name))
    for weight in slots:
        weight._is_sharded = True  # type: ignore[attr-defined]
    return slots


class XlaFullyShardedDataParallel(Wrapper):
    """Make the optimizer after wrapping, and call its own `step`: gradients arrive averaged.

    All ranks must start from the same weights.
    """

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        execute_sharding_on_init: bool = True,
        *,
        mark_step_on_finalization: bool = False,
        disable_reshard_on_root: bool = True,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        sharding_groups: collectives.Groups = None,
        sharding_rank: int | None = None,
        sharding_world_size: int | None = None,
        shard_param_on_dim_0: bool = False,
        auto_wrap_policy: wrap.Policy | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], object] | None = None,
        _shard_size_multiple: int = 128,
        **tuning: object,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        spmd_mode.refuse(name, "Use SpmdFullyShardedDataParallel.")
        if unknown := sorted(tuning.keys() - _WITHOUT_EFFECT):
            raise TypeError(f"{name} has no option {unknown[0]!r}")
        if isinstance(module, XlaFullyShardedDataParallel):
            raise RuntimeError(f"{name}: the module is wrapped already")
        members = collectives.own_group(sharding_groups, name)
        self.rank, self.world_size = members.index(ranks.rank()), len(members)
        if sharding_rank not in (None, self.rank) or sharding_world_size not in (
            None,
            len(members),
        ):
            raise ValueError(
                f"{name} was given rank {sharding_rank} of {sharding_world_size}, but this is rank "
                f"{self.rank} of the group {members}"
            )
        if auto_wrap_policy:
            options = {
                "reshard_after_forward": reshard_after_forward,
                "flatten_parameters": flatten_parameters,
                "execute_sharding_on_init": execute_sharding_on_init,
                "compute_dtype": compute_dtype,
                "buffer_dtype": buffer_dtype,
                "fp32_reduce_scatter": fp32_reduce_scatter,
                "sharding_groups": sharding_groups,
                "shard_param_on_dim_0": shard_param_on_dim_0,
                "param_init_fn": param_init_fn,
                "_shard_size_multiple": _shard_size_multiple,
            }
            wrap.wrap_children(
                module, auto_wrap_policy, auto_wrapper_callable or type(self), options
            )
        self._sharing = Sharing(
            sharding_groups,
            self.rank,
            self.world_size,
            shard_param_on_dim_0,
            _shard_size_multiple,
            compute_dtype,
            fp32_reduce_scatter,
        )
        self.reshard_after_forward = reshard_after_forward
        # The root's backward pass starts as soon as its forward pass ends.
        self._stays_gathered = disable_reshard_on_root
        self._syncs_after_backward = mark_step_on_finalization
        for inner in module.modules():
            if isinstance(inner, XlaFullyShardedDataParallel):
                inner._stays_gathered = inner._syncs_after_backward = False
        self._fsdp_wrapped_module = _Holder(module)
        _materialise(module, param_init_fn)
        self._shards = self._shard(module, flatten_parameters)
        self._move_buffers(module, buffer_dtype or compute_dtype)
        if execute_sharding_on_init:
            steps.sync()

    def _shard(self, module: nn.Module, is_flat: bool) -> list[Shard]:
        together: dict[object, dict[nn.Parameter, list[Slot]]] = collections.defaultdict(dict)
        for weight, slots in _slots_in(module).items():
            kind = weight.dtype, weight.requires_grad, weight.device
            together[kind if is_flat else weight][weight] = slots
        shards = [Shard(each, self._sharing) for each in together.values()]
        for i, shard in enumerate(shards):
            # Beside its module and with its name in it, which rules for weight decay go by.
            owner, name = (self.module, f"flat_param_{i}") if is_flat else shard.slots[0][0]
            owner.register_parameter(f"{name}_shard", shard.parameter)
        return shards

    @staticmethod
    def _move_buffers(module: nn.Module, dtype: torch.dtype | None) -> None:
        for each in _own_modules(module):
            for name, old in each.named_buffers(recurse=False):
                setattr(
                    each, name, old.to(devices.device(), dtype if old.is_floating_point() else None)
                )

    @property
    def module(self) -> nn.Module:
        return self._fsdp_wrapped_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if dtype := self._sharing.compute_dtype:
            args, kwargs = nested.map_leaves(
                (args, kwargs), Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x
            )
        gathered = Gathered(self._shards, self._sharing)
        output = self._fsdp_wrapped_module.module(*args, **kwargs)
        tracked: list[Tensor] = []
        nested.map_leaves(output, Tensor, lambda x: tracked.append(x) or x)  # type: ignore[func-returns-value]
        tracked = [each for each in tracked if each.grad_fn is not None]
        if not tracked or (self.reshard_after_forward and not self._stays_gathered):
            gathered.free()

        def before_backward(_: Tensor) -> None:
            gathered.fill()
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(gathered.free)
            if self._syncs_after_backward:
                engine.queue_callback(lambda: engine.queue_callback(steps.sync))

        for each in tracked:
            each.register_hook(before_backward)
        return output

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Gradients are averaged in every pass, since a rank has no room to keep them whole."""
        return contextlib.nullcontext()

    @torch.no_grad()
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, groups: collectives.Groups = None
    ) -> Tensor:
        """Clips by the norm of all ranks' gradients, and returns that."""
        groups, norm_type = groups or self._sharing.groups, float(norm_type)
        gradients = [each.grad for each in self.parameters() if each.grad is not None]
        own = nn.utils.get_total_norm(gradients, norm_type).to(devices.device(), torch.float32)
        if norm_type == math.inf:
            total = collectives.all_reduce("max", own, groups=groups)
        else:
            total = collectives.all_reduce("sum", own**norm_type, groups=groups) ** (1 / norm_type)
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, total)
        return total

    def get_shard_metadata(self) -> dict[str, Any]:
        """Save it beside the state dict, for `consolidate_sharded_model_checkpoints`.

        For the key of each shard it lists the parameters in it: their plain keys, and their shape.
        """
        paths = collections.defaultdict(list)
        for path, each in self.named_modules(remove_duplicate=False):
            paths[each].append(f"{path}.")
        shards = {
            shard.parameter: shard
            for each in self.modules()
            if isinstance(each, XlaFullyShardedDataParallel)
            for shard in each._shards
        }

        def contents(shard: Shard) -> list[tuple[list[str], tuple[int, ...]]]:
            keys = [
                [without_wrappers(path + name) for module, name in slots for path in paths[module]]
                for slots in shard.slots
            ]
            return [*zip(keys, shard.shapes, strict=True)]

        named = self.named_parameters(remove_duplicate=False)
        info = {key: contents(shards[each]) for key, each in named if each in shards}
        return {"rank": self.rank, "world_size": self.world_size, "shard_info": info}
