"""A loop over the first dim of some tensors, whose program does not grow with their length."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree as pytree

from torch_xla._compatibility import absent
from torch_xla._execution import loops

__getattr__ = absent.refusing(
    __name__,
    {
        "Builder Scan dynamic_slice dynamic_update_slice split tree_flatten_none "
        "value_and_grad_partitioned": "Use scan."
    },
)


class _Tree:
    """Containers of tensors, in which None stands for itself."""

    def __init__(self, tree: Any) -> None:
        leaves, self.structure = pytree.tree_flatten(tree)
        self._gaps = [leaf is None for leaf in leaves]
        self.tensors = [leaf for leaf in leaves if leaf is not None]

    def filled(self, tensors: loops.Tensors) -> Any:
        rest = iter(tensors)
        leaves = [None if is_gap else next(rest) for is_gap in self._gaps]
        return pytree.tree_unflatten(leaves, self.structure)


def _in_order_of(model: Any, tree: Any) -> Any:
    try:
        return pytree.tree_map(lambda _, leaf: leaf, model, tree)
    except ValueError as error:
        raise ValueError(f"scan: fn must return a carry that is built like init. {error}") from None


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: object = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = fn(carry, x)` for each row `x` of `xs`. Returns the last carry, and the ys
    stacked. All may be containers of tensors, and gradients also reach what `fn` closes over.

    `fn` is called once. To save memory, use `torch.utils.checkpoint` within it: the last two
    arguments change nothing.
    """
    first, rows = _Tree(init), _Tree(xs)
    made: list[_Tree] = []

    def body(carried: loops.Tensors, row: loops.Tensors) -> tuple[loops.Tensors, loops.Tensors]:
        carry, y = fn(first.filled(carried), rows.filled(row))
        made.append(_Tree(y))
        return _Tree(_in_order_of(init, carry)).tensors, made[0].tensors

    last, stacked = loops.scan(body, first.tensors, rows.tensors)
    return first.filled(last), made.pop().filled(stacked)
