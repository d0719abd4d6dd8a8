"""The differences from eager that docs/ops.md lists, each as narrowly as one call can tell."""

import torch
from torch.utils._pytree import tree_leaves

_FUSED = ("addcmul", "addcdiv", "lerp", "add.Tensor", "sub.Tensor")
_VIA_ONE = ("gelu", "logsumexp", "log_softmax", "logaddexp", "logcumsumexp")


def is_one_of(op, names):
    return any(name in op.name() for name in names)


def _floats(arguments):
    return [
        each
        for each in tree_leaves(arguments)
        if torch.is_tensor(each) and each.is_floating_point()
    ]


def _largest(x):
    return x.double().nan_to_num(0, 0, 0).abs().max() if x.numel() else 0


def size_of_terms(op, arguments, index, truth):
    """Where a rounding is of something larger than the result."""
    args = arguments[0]
    if is_one_of(op, _VIA_ONE):
        return args[0].abs() if is_one_of(op, ["gelu_backward"]) else 1
    if (op.name(), index) == ("aten::native_layer_norm", 1):  # The mean.
        return _largest(args[0])
    if is_one_of(op, ["norm_backward"]):
        named = zip(op._schema.arguments, args, strict=False)
        factors = [
            x for it, x in named if x is not None and it.name.endswith(("out", "std", "weight"))
        ]
        return torch.tensor([_largest(each) for each in factors]).prod()
    # One by one, in float32.
    return truth.abs() * args[0].numel() / truth.numel() / 16 if is_one_of(op, ["upsample"]) else 0


def allowed_elements(op, arguments, ours, theirs, truth):
    is_sum = torch.Tag.pointwise not in op.tags
    floats, limits = (
        _floats(arguments),
        torch.finfo(torch.float64 if ours.itemsize == 8 else torch.float32),
    )
    # Eager itself overflows on the way to a finite answer.
    allowed = ~theirs.isfinite() & truth.to(ours.dtype).isfinite()
    if is_sum or is_one_of(op, _FUSED):
        allowed |= ~theirs.isfinite() & ~ours.isfinite()
    if is_one_of(op, _FUSED) and any(_largest(x) > limits.max / 2 for x in floats):
        allowed |= ours.isinf()
    if is_one_of(op, ["logit_backward"]):
        allowed |= (floats[1] == 0) & (ours == -theirs)
    if is_sum and any(_largest(x) * x.numel() > limits.max for x in [truth, *floats]):
        allowed |= ~ours.isfinite()
    if (
        is_one_of(op, ["prod"])
        and (sizes := floats[0].double().abs())[sizes != 0].log().abs().sum() > 85
    ):
        allowed |= ~ours.isfinite() | (ours == 0) | (theirs == 0) | ~theirs.isfinite()
    # Eager multiplies padding by what is not finite, and its remainders overflow in a quotient.
    if is_one_of(op, ["upsample", "convolution", "fmod", "remainder"]):
        allowed |= theirs.isnan() & (
            not is_one_of(op, ["fmod", "remainder"]) or arguments[0][1] != 0
        )
    if is_one_of(op, ["norm"]) and any(_largest(x) > limits.max**0.5 for x in floats):
        allowed |= theirs.isnan()
    for x in (each for each in floats if each.shape == ours.shape):
        allowed |= (x != 0) & (x.double().abs() < limits.tiny)
    if op.name().endswith("_backward"):
        for x in (each for each in floats[1:] if each.shape == ours.shape):
            allowed |= ~x.isfinite()
    return allowed


def with_numbers_as_on_the_device(op, arguments):
    if (
        is_one_of(op, ["pow.Tensor_Scalar"])
        and isinstance(arguments[0][1], float)
        and arguments[0][0].dtype != torch.float64
    ):
        return (arguments[0][0], torch.tensor(arguments[0][1]).item()), arguments[1]
    return arguments
