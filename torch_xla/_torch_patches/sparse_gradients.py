"""Lets SparseAdam, Adagrad and DDP take the strided gradients of `sparse=True` embeddings.

PyTorch knows a sparse gradient by its layout. Where the device has kept one's rows, these
optimizers work on those alone, as they do in eager.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from torch_xla._extension import _C


class _Rows:
    """Copies of the rows that a gradient has, from its weight and that one's state.

    A row that was looked up twice has two, which get the same update. If the gradient is only a
    table, these are the tables themselves.
    """

    def __init__(self, gradient: Tensor, *tables: Tensor) -> None:
        self.gradient, self.parts, self._tables = gradient, tables, tables
        self._indices: Tensor | None = None
        if found := _C.indices_and_rows(gradient):
            self._indices, order = found[0].sort(stable=True)
            distinct = self._indices.diff(prepend=self._indices[:1]).bool().cumsum(0)
            totals = torch.full_like(found[1], -0.0)
            totals.index_add_(0, distinct, found[1].index_select(0, order))
            self.gradient = totals.index_select(0, distinct)
            self.parts = tuple(table.index_select(0, self._indices) for table in tables)

    def are_present(self) -> Tensor:
        """Adding to a zeroed table erases its marks. Then a row of zeros counts as absent."""
        rows = self.gradient.reshape(len(self.gradient), -1)
        is_zero = (rows == 0).all(1)
        is_absent = is_zero & rows.signbit().all(1)
        if self._indices is None:
            is_absent = torch.where(is_absent.any(), is_absent, is_zero)
        return ~is_absent.view(-1, *[1] * (self.gradient.dim() - 1))

    def put_back(self) -> None:
        if self._indices is not None:
            for table, rows in zip(self._tables, self.parts, strict=True):
                table.index_copy_(0, self._indices, rows)


def _update(table: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table))
    state["step"] += 1
    rows = _Rows(gradient, table, state["exp_avg"], state["exp_avg_sq"])
    is_present, (first, second) = rows.are_present(), group["betas"]
    slope = -rows.gradient if group.get("maximize") else rows.gradient
    weight, mean, square = rows.parts
    mean.add_(torch.where(is_present, (slope - mean) * (1 - first), 0))
    square.add_(torch.where(is_present, (slope.square() - square) * (1 - second), 0))
    rate = group["lr"] * (1 - second ** state["step"]) ** 0.5 / (1 - first ** state["step"])
    weight.sub_(torch.where(is_present, rate * mean / (square.sqrt() + group["eps"]), 0))
    rows.put_back()


def _sparse_adam_on_xla_too(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def step_on_xla_too(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        ours = [
            (weight, weight.grad, group)
            for group in self.param_groups
            for weight in group["params"]
            if weight.is_xla and weight.grad is not None
        ]
        try:
            with torch.no_grad():
                for weight, gradient, group in ours:
                    _update(weight, gradient, self.state[weight], group)
                    weight.grad = None
            step(self)
        finally:
            for weight, gradient, _ in ours:
                weight.grad = gradient
        return loss

    return step_on_xla_too


def _adagrad_on_rows(step: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(step)
    def step_on_rows(
        params: list[Tensor], grads: list[Tensor], sums: list[Tensor], *more: Any, **options: Any
    ) -> None:
        changes_all_rows = options["weight_decay"] != 0 or options["differentiable"]
        if changes_all_rows or torch.compiler.is_compiling() or not _C.is_any_sparse(grads):
            step(params, grads, sums, *more, **options)
            return
        found = [_Rows(*each) for each in zip(grads, params, sums, strict=True)]
        weights, totals = ([rows.parts[i] for rows in found] for i in range(2))
        step(weights, [rows.gradient for rows in found], totals, *more, **options)
        for rows in found:
            rows.put_back()

    return step_on_rows


def _expecting_strided(list_parameters: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(list_parameters)
    def list_for_reducer(self: Any) -> tuple[list[Tensor], list[bool]]:
        weights, are_sparse = list_parameters(self)
        pairs = zip(weights, are_sparse, strict=True)
        return weights, [is_sparse and not weight.is_xla for weight, is_sparse in pairs]

    return list_for_reducer


def apply() -> None:
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    ddp._build_params_for_reducer = _expecting_strided(ddp._build_params_for_reducer)
    adam: Any = torch.optim.SparseAdam
    adam.step = _sparse_adam_on_xla_too(adam.step)
    steps = vars(import_module("torch.optim.adagrad"))
    # Not the step for `foreach=False`, which TorchScript must be able to compile.
    steps["_multi_tensor_adagrad"] = _adagrad_on_rows(steps["_multi_tensor_adagrad"])
