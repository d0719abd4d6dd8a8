"""Judges one call of an ATen op by eager's result for the same inputs."""

import contextlib

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fuzz import differences

# In units of the dtype's precision, or of eager's own error if that is larger.
SLACK = 16
# Eager keeps the statistics of these in double on the CPU alone, and the last has a float32
# constant for float64. PyTorch's own decomposition is their second oracle.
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
    if op is torch.ops.aten._fused_rms_norm_backward.default:  # The CPU has no kernel for it.
        op = decomposition_table[op]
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


def complaint(op, arguments, results):
    """None if every element is eager's, or is about as near to the truth as can be expected."""
    arguments = differences.with_numbers_as_on_the_device(op, arguments)
    eager = _results(op, arguments)
    if all(same(*pair).all() for pair in zip(results, eager, strict=True)):
        return None
    with flushing_denormals():
        flushed = _results(op, arguments)
    others = [flushed]
    if differences.is_one_of(op, DECOMPOSED) and op in decomposition_table:
        others.append(_results(decomposition_table[op], arguments))
    exact = _results(op, _widened(arguments))
    disturbed = [_results(op, _widened(arguments, seed)) for seed in range(1, 5)]
    for index, (ours, theirs, truth) in enumerate(zip(results, eager, exact, strict=True)):
        is_right = same(ours, theirs) | same(ours, flushed[index])
        if ours.is_floating_point():
            limits = torch.finfo(ours.dtype)
            # In float64 alone, a convolution may multiply its padding by what is not finite.
            if differences.is_one_of(op, ["convolution"]):
                truth = theirs.double().where(truth.isnan(), truth)
            moves = torch.stack([(each[index] - truth).abs() for each in disturbed])
            # A disturbed input may have left the function's domain, which tells nothing.
            spread = moves.masked_fill(moves.isnan(), 0).amax(0)
            errors = (theirs - truth).abs()
            for each in others:
                errors = errors.fmax((each[index].reshape(truth.shape) - truth).abs())
            allowed = SLACK * (spread + errors + _precision(ours.dtype) * truth.abs() + limits.tiny)
            allowed += (
                SLACK
                * _precision(ours.dtype)
                * differences.size_of_terms(op, arguments, index, truth)
            )
            is_right |= (ours - truth).abs() <= allowed + limits.eps * truth.abs()
            is_right |= same(ours, truth.to(ours.dtype))
            is_right |= differences.allowed_elements(op, arguments, ours, theirs, truth)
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
