"""Policies that choose the submodules to shard by themselves.

A policy is asked with `recurse` whether to look inside a module, and without whether to wrap it.
`unwrapped_params` counts the module's elements that no wrapper within it has taken.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from torch_xla._compatibility import absent
from torch_xla._training.wrapper import Wrapper

__getattr__ = absent.refusing(__name__, {"recursive_wrap": "Pass auto_wrap_policy to FSDP."})

Policy = Callable[..., bool]


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: Collection[type]
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 10**8,
    force_leaf_modules: Collection[type] | None = None,
    exclude_wrap_modules: Collection[type] | None = None,
) -> bool:
    """It does not look inside `force_leaf_modules`, by default multi-head attention."""
    leaves = (nn.MultiheadAttention,) if force_leaf_modules is None else force_leaf_modules
    spared = tuple(leaves if recurse else exclude_wrap_modules or ())
    return unwrapped_params >= min_num_params and not isinstance(module, spared)


def _unwrapped_size(module: nn.Module) -> int:
    if isinstance(module, Wrapper):
        return 0
    own = sum(each.numel() for each in module.parameters(recurse=False))
    return own + sum(map(_unwrapped_size, module.children()))


def wrap_children(
    module: nn.Module, policy: Policy, wrapper: Callable[..., nn.Module], options: Mapping[str, Any]
) -> None:
    """From the leaves up. A module that is used in two places is wrapped once."""
    done: dict[nn.Module, nn.Module] = {}

    def says(each: nn.Module, recurse: bool) -> bool:
        return policy(module=each, recurse=recurse, unwrapped_params=_unwrapped_size(each))

    def visit(parent: nn.Module) -> None:
        # Attention reads the weights of its projection without calling it.
        if isinstance(parent, nn.MultiheadAttention) or not says(parent, recurse=True):
            return
        for name, child in parent._modules.items():
            if child is None or isinstance(child, Wrapper):
                continue
            if child not in done:
                visit(child)
                is_called = type(child).forward is not nn.Module.forward
                wraps = is_called and says(child, recurse=False)
                done[child] = wrapper(child, **options) if wraps else child
            parent._modules[name] = done[child]

    visit(module)
