"""Records a function's ops as plain StableHLO, without running them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_xla._device import devices
from torch_xla._execution import steps
from torch_xla._extension import _C


class OnTheDevice(torch.overrides.TorchFunctionMode):
    """An exported graph names the device on which it was traced."""

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: devices.device(), (args, kwargs or {}))
        return function(*args, **kwargs)


def text_of_pending(tensors: Sequence[Tensor] | None) -> str:
    for each in tensors or ():
        if not (isinstance(each, Tensor) and each.device.type == "xla"):
            raise TypeError(f"get_stablehlo takes xla tensors, but got {each!r}")
    return _C.export_stablehlo([], list(tensors or ()))[0]


def export(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> tuple[str, list[Tensor], list[Tensor]]:
    """Returns the text, its arguments after `inputs`, and tensors like its results."""
    uploaded = [each.detach().cpu().contiguous().to("xla") for each in inputs]
    _C.record_portably(True)
    try:
        # A read or a fallback would bake this call's values in.
        with torch.no_grad(), steps.in_mode(_C.Mode.WHOLE_GRAPH):
            outputs = [each.to("xla") for each in function(*(each.clone() for each in uploaded))]
    finally:
        _C.record_portably(False)
    text, captured = _C.export_stablehlo(uploaded, outputs)
    models = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in outputs]
    return text, [each.cpu() for each in captured], models
