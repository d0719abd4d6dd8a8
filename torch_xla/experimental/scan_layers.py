"""Runs a stack of like layers as one loop, so that the compiler sees one of them."""

import contextlib
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torch_xla._extension import _C
from torch_xla.distributed.spmd.xla_sharding import Tiled
from torch_xla.experimental.scan import scan

_SETTINGS = bool, int, float, str, tuple, types.NoneType, types.BuiltinFunctionType


class _Differing:
    """Stands for an attribute that is not the same in all layers, such as a layer's number."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(
            f"scan_layers: the layers differ in {self._name}, and use it. Make it a buffer."
        )

    __bool__ = __eq__ = __lt__ = __gt__ = __le__ = __ge__ = __hash__ = _refuse
    __index__ = __float__ = __call__ = __iter__ = __getitem__ = __getattr__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __pow__ = _refuse
    __truediv__ = __rtruediv__ = __neg__ = _refuse


def _differ(a: object, b: object) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return a is not b
    if isinstance(a, types.FunctionType):
        return a.__code__ is not getattr(b, "__code__", None)
    return isinstance(a, _SETTINGS) and repr(a) != repr(b)


@contextlib.contextmanager
def _hiding_differences(layers: Sequence[nn.Module]) -> Iterator[None]:
    hidden = []
    for first, *others in zip(*(layer.modules() for layer in layers), strict=True):
        for name, value in vars(first).items():
            if any(_differ(value, vars(other).get(name)) for other in others):
                hidden.append((first, name, value))
    try:
        for module, name, _ in hidden:
            vars(module)[name] = _Differing(f"{type(module).__name__}.{name}")
        yield
    except TypeError as error:
        if _Differing.__name__ in str(error):
            _Differing(" or ".join({f"{type(m).__name__}.{name}" for m, name, _ in hidden}))()
        raise
    finally:
        for module, name, value in hidden:
            vars(module)[name] = value


def _build_of(layer: nn.Module) -> dict[str, object]:
    tensors = (*layer.named_parameters(), *layer.named_buffers())
    build: dict[str, object] = {name: (tuple(x.shape), x.dtype) for name, x in tensors}
    return build | {name: type(each).__name__ for name, each in layer.named_modules()}


def scan_layers(
    layers: Iterable[nn.Module],
    input_data: Any,
    partition_fn: object = None,
    is_layer_pure: bool = False,
) -> Any:
    """As `nn.Sequential(*layers)(input_data)`, by calling the first layer once. See `scan`."""
    if not (layers := list(layers)):
        return input_data
    first = _build_of(layers[0])
    for number, build in enumerate(map(_build_of, layers)):
        for name in sorted(first.keys() | build.keys()):
            if first.get(name) != build.get(name):
                raise ValueError(
                    f"scan_layers: the layers have mismatched keys or shapes. At {name!r}, layer 0 "
                    f"has {first.get(name)} and layer {number} has {build.get(name)}."
                )
    states = [dict((*each.named_parameters(), *each.named_buffers())) for each in layers]
    stacked = {name: torch.stack([state[name] for state in states]) for name in states[0]}
    # The partitioner would otherwise gather all layers' weights before the loop.
    tilings = {name: _C.tiling_of(each) for name, each in states[0].items()}
    split = {name: each for name, each in tilings.items() if each and not each.is_manual}
    stacked |= {name: Tiled.apply(stacked[name], each.stacked()) for name, each in split.items()}
    buffers = [name for name, _ in layers[0].named_buffers()]

    def run_layer(carry: Any, row: tuple[dict[str, Tensor], Tensor]) -> tuple[Any, Any]:
        state = row[0] | {name: Tiled.apply(row[0][name], each) for name, each in split.items()}
        state |= {name: row[0][name].clone() for name in buffers}
        carry = torch.func.functional_call(layers[0], state, (carry,))
        return carry, {name: state[name] for name in buffers if not _C.is_placeholder(state[name])}

    # Layers without tensors must be counted too.
    count = torch.empty(len(layers), device="xla")
    with _hiding_differences(layers):
        output, changed = scan(run_layer, input_data, (stacked, count))
    with torch.no_grad():
        for name, values in changed.items():
            for state, value in zip(states, values, strict=True):
                state[name].copy_(value)
    return output
