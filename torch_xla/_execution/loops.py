"""Users' loops on the device, over flat lists of tensors. A body is called once."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from torch_xla._extension import _C

Tensors = list[Tensor]

_this_thread = threading.local()


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Outsiders(TorchFunctionMode):
    """Finds what a body takes from outside that needs a gradient, and gives it stand-ins, so that
    the gradients of one pass end there."""

    def __init__(self, own: Sequence[Tensor]) -> None:
        super().__init__()
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._stand_ins = {id(each): (each, each) for each in own}
        self._outer: _Outsiders | None = getattr(_this_thread, "innermost", None)
        self.originals: Tensors = []
        self.leaves: Tensors = []

    @contextlib.contextmanager
    def as_innermost(self) -> Iterator[None]:
        """The loops around this one leave all that is done meanwhile alone."""
        _this_thread.innermost = self
        try:
            yield
        finally:
            _this_thread.innermost = self._outer

    def call(self, body: Callable[..., Any], *args: Any) -> Any:
        with self:
            return body(*args)

    def _add(self, tensor: Tensor, leaf: Tensor) -> None:
        self._stand_ins[id(leaf)] = leaf, leaf
        self.originals.append(self._outer.stand_in(tensor) if self._outer else tensor)
        self.leaves.append(leaf)

    def stand_in(self, tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            node = tensor.grad_fn
            is_inner = node is not None and node._sequence_nr() >= self._first_node
            if is_inner or not tensor.requires_grad:
                return tensor
            if id(tensor) not in self._stand_ins:
                self._add(tensor, tensor.detach().requires_grad_())
                self._stand_ins[id(tensor)] = tensor, self.leaves[-1]
            return self._stand_ins[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _this_thread.innermost is self:
            args, kwargs = pytree.tree_map_only(Tensor, self.stand_in, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def add_unseen(self, outputs: Sequence[Tensor]) -> None:
        """The arguments of a custom autograd function pass no mode."""
        nodes, seen = [each.grad_fn for each in outputs], set()
        while nodes:
            if (node := nodes.pop()) is None or node in seen:
                continue
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                if self._stand_ins.get(id(leaf), (None, None))[1] is not leaf:
                    self._add(leaf, leaf)
            elif node._sequence_nr() < self._first_node:
                raise RuntimeError(
                    f"the body of a loop passes a result of {node.name()} from outside straight to "
                    "a custom autograd function. Pass a clone of it."
                )
            nodes += [earlier for earlier, _ in node.next_functions]


def _check_carried(name: str, before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
    old, new = ([(tuple(x.shape), x.dtype, str(x.device)) for x in xs] for xs in (before, after))
    if old != new:
        raise ValueError(f"{name}: the body was given {old} to carry, but returned {new}")


def require_on_device(name: str, values: Sequence[object]) -> None:
    for each in values:
        if not (isinstance(each, Tensor) and each.device.type == "xla"):
            found = f"a tensor on {each.device}" if isinstance(each, Tensor) else repr(each)
            raise ValueError(f"{name} takes tensors on xla, but got {found}")


class _Scan:
    def __init__(
        self,
        body: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
        given: Tensors,
        count: int,
    ) -> None:
        self._body, self._given, self._count = body, given, count
        # These two have the carried tensors first.
        self.sources: Tensors = []
        self.seeded_outputs: list[int] = []
        self.results, self.backward, self.saved = _C.scan(
            given[:count], given[count:], self._record
        )

    def _record(self, leaves: Tensors) -> _C.Pass:
        with (outsiders := _Outsiders(leaves)).as_innermost():
            return self._differentiate(leaves, outsiders)

    def _differentiate(self, leaves: Tensors, outsiders: _Outsiders) -> _C.Pass:
        count, tracks = self._count, torch.is_grad_enabled()
        # What is carried may come to need a gradient in a later pass.
        tracked = [
            i
            for i, each in enumerate(self._given)
            if tracks and (_is_inexact(each) if i < count else each.requires_grad)
        ]
        for i in tracked:
            leaves[i].requires_grad_()
        inputs = [each.clone() for each in leaves]
        carried, rows = outsiders.call(self._body, inputs[:count], inputs[count:])
        require_on_device("scan", outputs := [*carried, *rows])
        _check_carried("scan", leaves[:count], carried)
        if not all(map(_C.is_placeholder, inputs[count:])):
            raise ValueError("scan: the body changes its row of xs in place. Change a clone.")
        if tracks:
            outsiders.add_unseen(outputs := [*map(outsiders.stand_in, outputs)])
        if not tracks or not any(x.requires_grad for x in self._given + outsiders.originals):
            return _C.Pass(outputs, [], [], 0, 0)

        self.sources = [self._given[i] for i in tracked] + outsiders.originals
        self.seeded_outputs = [
            i for i, x in enumerate(outputs) if (i in tracked if i < count else x.requires_grad)
        ]
        seeds = [_C.placeholder_like(outputs[i]) for i in self.seeded_outputs]
        ends = [(outputs[i], x) for i, x in zip(self.seeded_outputs, seeds, strict=True)]
        ends = [(output, seed) for output, seed in ends if output.requires_grad]
        wanted = [leaves[i] for i in tracked] + outsiders.leaves
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if ends:
            with torch.autocast("xla", enabled=False):
                roots, given = zip(*ends, strict=True)
                found = torch.autograd.grad(roots, wanted, given, allow_unused=True)
        gradients = [
            torch.zeros_like(x) if g is None else g for x, g in zip(wanted, found, strict=True)
        ]
        carried_count = sum(i < count for i in tracked)
        return _C.Pass(outputs, seeds, gradients, carried_count, len(outsiders.leaves))


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scan: _Scan, *_: Tensor) -> tuple[Tensor, ...]:
        context.run, context.seeded = scan.backward, scan.seeded_outputs
        context.save_for_backward(*scan.saved)
        unseeded = (x for i, x in enumerate(scan.results) if i not in scan.seeded_outputs)
        context.mark_non_differentiable(*unseeded)
        return tuple(scan.results)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        seeds = [gradients[i] for i in context.seeded]
        return None, *context.run.run([*seeds, *context.saved_tensors])


def _as_seen_here(tensors: Sequence[Tensor]) -> Tensors:
    outer: _Outsiders | None = getattr(_this_thread, "innermost", None)
    return [outer.stand_in(each) if outer else each for each in tensors]


def scan(
    body: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]], carried: Tensors, rows: Tensors
) -> tuple[Tensors, Tensors]:
    """The body takes what is carried and a row of each of `rows`, and returns two such lists."""
    require_on_device("scan", carried + rows)
    lengths = {each.shape[:1] for each in rows}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            "scan: xs must have tensors whose first dims are equally long and not empty, but has "
            f"the shapes {[tuple(each.shape) for each in rows]}"
        )
    made = _Scan(body, _as_seen_here(carried + rows), len(carried))
    results = [*_WithGradients.apply(made, *made.sources)] if made.backward else made.results
    return results[: len(carried)], results[len(carried) :]


class _WithoutGradients(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, results: Tensors, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(_context: Any, *_: Tensor) -> None:
        raise NotImplementedError(
            "torch_xla's while_loop and fori_loop have no gradient. Use scan, or torch.while_loop."
        )


def while_loop(
    condition: Callable[..., Tensor | bool], body: Callable[..., Sequence[Tensor]], carried: Tensors
) -> Tensors:
    require_on_device("while_loop", carried)
    carried = _as_seen_here(carried)
    outsiders, endless = _Outsiders([]), (1 << 63) - 1

    def goes_on(values: Sequence[Tensor]) -> Tensor:
        verdict = torch.as_tensor(condition(*values), device=carried[0].device)
        if verdict.numel() != 1:
            raise ValueError(f"while_loop: the condition has the shape {tuple(verdict.shape)}")
        return verdict.reshape(()).bool()

    def one_pass(given: Tensors) -> Tensors:
        require_on_device("while_loop", following := [*outsiders.call(body, *given[2:])])
        _check_carried("while_loop", carried, following)
        return [goes_on(following), *following]

    with torch.no_grad(), outsiders.as_innermost():
        results = _C.loop(endless, [goes_on(carried), *carried], one_pass, True, True)[1:]
    return [*_WithoutGradients.apply(results, *carried, *outsiders.originals)]
