"""Judges one call of an ATen op by eager's result for the same inputs."""

import contextlib

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# In units of the dtype's precision, or of eager's own error if that is larger.
SLACK = 16
# Eager keeps the statistics of these in double on the CPU alone, and the last has a float32 constant
# for float64. PyTorch's own decomposition is their second oracle.
DECOMPOSED = ("batch_norm", "layer_norm", "group_norm", "hardsigmoid_backward")


@contextlib.contextmanager
def flushing_denormals():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def same(ours, theirs):
    return (ours == theirs) | (ours.isnan() & theirs.isnan())


def _results(op, arguments):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, arguments)
    return [each for each in tree_leaves(op(*args, **kwargs)) if isinstance(each, torch.Tensor)]


def _widened(arguments, noise_seed=None):
    """In float64. With a seed, each element is off by about a rounding of its own dtype."""
    source = torch.Generator().manual_seed(noise_seed or 0)

    def widen(each):
        if isinstance(each, torch.dtype) and each.is_floating_point:
            return torch.float64
        if not (isinstance(each, torch.Tensor) and each.is_floating_point()):
            return each
        if noise_seed is None:
            return each.double()
        noise = torch.randn(each.shape, generator=source, dtype=torch.float64)
        return each.double() * (1 + noise * _precision(each.dtype))

    return tree_map(widen, arguments)


def _precision(dtype):
    """16-bit floats are computed in float32. For float64, the truth has rounding of its own."""
    return 1e-13 if dtype == torch.float64 else torch.finfo(torch.float32).eps


def _is_gradient_of_no_number(op, arguments, result):
    """There eager's scalar and vector loops disagree with each other."""
    found = torch.zeros_like(result, dtype=torch.bool)
    if op.name().endswith("_backward"):
        for each in tree_leaves(arguments)[1:]:
            if isinstance(each, torch.Tensor) and each.shape == result.shape:
                found |= ~each.isfinite()
    return found


def _may_leave_the_range(op, arguments):
    """A product in another order has other partial products."""
    if "prod" not in op.name():
        return False
    x = arguments[0][0].double().abs()
    return bool(x[x != 0].log().abs().sum() > 85)


def complaint(op, arguments, results):
    """None if every element is eager's, or is about as near to the truth as can be expected."""
    eager = _results(op, arguments)
    if all(same(*pair).all() for pair in zip(results, eager, strict=True)):
        return None
    with flushing_denormals():
        flushed = _results(op, arguments)
    others = [flushed]
    if any(name in op.name() for name in DECOMPOSED) and op in decomposition_table:
        others.append(_results(decomposition_table[op], arguments))
    exact = _results(op, _widened(arguments))
    is_sum = torch.Tag.pointwise not in op.tags
    disturbed = [_results(op, _widened(arguments, seed)) for seed in range(1, 5)]
    for index, (ours, theirs, truth) in enumerate(zip(results, eager, exact, strict=True)):
        is_right = same(ours, theirs) | same(ours, flushed[index])
        if ours.is_floating_point():
            limits = torch.finfo(ours.dtype)
            spread = torch.stack([(each[index] - truth).abs() for each in disturbed]).amax(0)
            errors = (theirs - truth).abs()
            for each in others:
                errors = errors.fmax((each[index].reshape(truth.shape) - truth).abs())
            allowed = SLACK * (spread + errors + _precision(ours.dtype) * truth.abs() + limits.tiny)
            is_right |= (ours - truth).abs() <= allowed + limits.eps * truth.abs()
            is_right |= same(ours, truth.to(ours.dtype))
            # Where eager itself overflows on the way to a finite answer, it is no oracle.
            is_right |= ~theirs.isfinite() & truth.to(ours.dtype).isfinite()
            # Whether infinities meet, and so make NaN, depends on the order of a sum.
            is_right |= is_sum & ~theirs.isfinite() & ~ours.isfinite() & (theirs != -ours)
            # Eager multiplies a neighbour that is not finite by its weight of 0.
            is_right |= theirs.isnan() & ("upsample" in op.name())
            is_right |= _may_leave_the_range(op, arguments) & (~ours.isfinite() | (ours == 0))
            is_right |= _is_gradient_of_no_number(op, arguments, ours)
        if not is_right.all():
            at = tuple((~is_right).nonzero()[0].tolist())
            given = [
                each[at].item()
                for each in tree_leaves(arguments)
                if isinstance(each, torch.Tensor) and each.shape == ours.shape
            ]
            return (
                f"result {index} at {at} is {ours[at].item()} where eager has {theirs[at].item()} "
                f"and float64 {truth[at].item()}, from {given}"
            )
    return None
