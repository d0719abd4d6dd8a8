"""Lets DeviceMesh, DTensor and FSDP2 treat `xla` as the ordinary device that it is here.

PyTorch sends meshes of that name to upstream's GSPMD, offsets DTensor's random ops in a state
of CUDA's kind, and cannot resize an xla storage, which is how FSDP2 frees a gathered weight.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from torch_xla._extension import _C
from torch_xla._torch_patches import after_import
from torch_xla._training import shard_streams


def forget_special_case(function: Callable[..., Any]) -> None:
    """Makes the function's comparisons with 'xla' fail, for all who have imported it."""
    function = inspect.unwrap(function)
    constants = ["upstream xla" if each == "xla" else each for each in function.__code__.co_consts]
    function.__code__ = function.__code__.replace(co_consts=tuple(constants))


@functools.cache
def _patch_dtensor() -> None:
    """Only once there is a mesh, because DTensor is slow to import."""
    from torch.distributed.tensor import _api, _dispatch, _random

    forget_special_case(_api.distribute_tensor)
    forget_special_case(_api.distribute_module)
    tracker: Any = _random.OffsetBasedRNGTracker
    get_state, region = tracker._get_device_state, tracker._distribute_region

    def state_on_host(self: Any) -> Any:
        """Every backend can broadcast that, which the tracker does once."""
        return (
            self._device_handle.get_rng_state() if self._device.type == "xla" else get_state(self)
        )

    def any_region(self: Any, spec: Any, generator: torch.Generator | None = None) -> Any:
        if self._device.type != "xla":
            return region(self, spec, generator)
        if spec.mesh.device_type == "xla" and self.distribute_region_enabled:
            return shard_streams.drawing_for(spec, generator)
        return contextlib.nullcontext()

    tracker._get_device_state, tracker._distribute_region = state_on_host, any_region
    if hasattr(_dispatch, "run_dtensor_rng_op"):
        _draw_without_offsets(tracker, _dispatch)


def _draw_without_offsets(tracker: Any, dispatch: Any) -> None:
    """On the accelerator, newer versions pass two offsets to an op, and use no region."""
    offsets_of, draw = tracker._compute_rng_offsets, dispatch.run_dtensor_rng_op

    def offsets_or_spec(self: Any, spec: Any) -> Any:
        return (spec, None) if self._device.type == "xla" else offsets_of(self, spec)

    def draw_anywhere(first: Any, second: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if second is not None:
            return draw(first, second, op, *args, **kwargs)
        with shard_streams.drawing_for(first, None):
            return op(*args, **kwargs)

    tracker._compute_rng_offsets, dispatch.run_dtensor_rng_op = offsets_or_spec, draw_anywhere


def _move_inputs(module: Any) -> None:
    """FSDP2 does so for a fixed list of devices."""
    before_forward = module.FSDPState._root_pre_forward

    def with_inputs_on_xla(self: Any, *given: Any) -> Any:
        args, kwargs = before_forward(self, *given)
        if self._device.type == "xla" and self._state_ctx.iter_forward_root is self:
            moved = module._to_kwargs(args, kwargs, self._device, False) if args or kwargs else None
            return (moved[0][0], moved[1][0]) if moved else (args, kwargs)
        return args, kwargs

    module.FSDPState._root_pre_forward = with_inputs_on_xla


def _serve_copies(module: Any) -> None:
    """Older versions register FSDP2's copies for a fixed list of devices."""
    if copy_in := getattr(module, "all_gather_copy_in_cuda", None):
        module.lib.impl("all_gather_copy_in", copy_in, "XLA")
        for name in ("split_with_sizes_copy", "chunk_cat"):
            module.lib.impl(name, getattr(module, name), "XLA")


def apply() -> None:
    after_import.change("torch.distributed.fsdp._fully_shard._fsdp_collectives", _serve_copies)
    after_import.change("torch.distributed.fsdp._fully_shard._fsdp_state", _move_inputs)
    make_mesh, resize = DeviceMesh.__init__, torch.UntypedStorage.resize_
    forget_special_case(make_mesh)

    @functools.wraps(make_mesh)
    def make_any_mesh(self: DeviceMesh, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type == "xla":
            _patch_dtensor()
        make_mesh(self, device_type, *args, **kwargs)

    @functools.wraps(resize)
    def resize_any(self: torch.UntypedStorage, size: int) -> Any:
        if self.device.type != "xla":
            return resize(self, size)
        _C.resize_storage(self, size)
        return self

    DeviceMesh.__init__ = make_any_mesh  # type: ignore[method-assign]
    torch.UntypedStorage.resize_ = resize_any  # type: ignore[method-assign, assignment]
