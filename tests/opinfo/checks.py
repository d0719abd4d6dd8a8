"""The ways in which one op is compared with eager. Each raises if it finds a difference."""

import contextlib
import functools
import random
import warnings
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import torch_xla
import torch_xla.core.xla_model as xm
from meshes import shard_at_random
from opinfo import exceptions
from torch_xla._torch_patches import accelerator
from torch_xla.debug import metrics

OPS = {op.full_name: op for op in op_db}
# The device of the eager run that is compared with.
reference = "cpu"
sharding_seed = 0
SEED = 42  # The database seeds its random ops with this.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3}


class NotApplicableError(Exception):
    pass


def rebuilt(arguments, device, widen=False):
    """A copy on `device`, with the same strides, offsets and sharing of storage."""
    storages, tensors = {}, {}

    def move(item):
        if isinstance(item, str | torch.device) and str(item) == "cpu":
            return device
        if not isinstance(item, torch.Tensor) or item.is_meta:
            return item
        if id(item) not in tensors:
            tensors[id(item)] = move_tensor(item.detach()).requires_grad_(item.requires_grad)
            if device == "xla" and torch_xla.runtime.is_spmd():
                shard_at_random(tensors[id(item)], seed=len(tensors) + item.numel() + sharding_seed)
        return tensors[id(item)]

    def move_tensor(tensor):
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.to(device, copy=True)
        key = tensor.untyped_storage()._cdata, tensor.dtype
        if key not in storages:
            whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            dtype = torch.float64 if widen and whole.is_floating_point() else whole.dtype
            storages[key] = whole.to(device, dtype, copy=True)
        return storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data

    return tree_map(move, arguments)


def arguments_of(op, sample, device, widen=False):
    args, kwargs = rebuilt(((sample.input, *sample.args), sample.kwargs), device, widen)
    if op.name == "tensor_split":  # On every device, its indices must be on the CPU.
        args = (args[0], *sample.args)
    return args, kwargs


def on_cpu(results):
    return [each.detach().cpu() if torch.is_tensor(each) else each for each in tree_leaves(results)]


def assert_same(got, want, exact):
    """Where the two differ beyond rounding, ours must be about as near to float64 as eager is."""
    got, want = on_cpu(got), on_cpu(want)
    assert len(got) == len(want), f"{len(got)} results, expected {len(want)}"
    for index, (ours, eager) in enumerate(zip(got, want, strict=True)):
        is_tensor = torch.is_tensor(eager)
        is_inexact = eager.is_floating_point() or eager.is_complex() if is_tensor else True
        tolerance = TOLERANCES.get(getattr(eager, "dtype", None), 1e-4) if is_inexact else 0
        try:
            torch.testing.assert_close(ours, eager, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError:
            is_comparable = is_tensor and (ours.dtype, ours.shape) == (eager.dtype, eager.shape)
            if not (is_comparable and is_inexact and is_as_near(ours, eager, exact, index)):
                raise


def is_as_near(ours, eager, exact, index):
    try:
        truth = on_cpu(exact())[index]
    except RuntimeError:
        return False
    finite = truth.isfinite() & eager.isfinite()
    if not finite.any() or not torch.allclose(ours[~finite], eager[~finite], equal_nan=True):
        return False
    ours_error, eager_error = ((each - truth)[finite].abs().max() for each in (ours, eager))
    return bool(ours_error <= 2 * eager_error)


def choose(samples, limit):
    # The database seeds every kind of device before each sample, which formats the stack for each
    # that is absent. That would be most of a check's time.
    with mock.patch.object(torch, "manual_seed", torch.default_generator.manual_seed):
        samples = list(samples)
    return samples if len(samples) <= limit else random.Random(0).sample(samples, limit)


def split_anew(results):
    """Half of them. A mark spreads backwards, and so changes how the op itself is split."""
    leaves = tree_leaves(results)
    for index, each in enumerate(leaves):
        if not (torch.is_tensor(each) and each.is_xla and each.layout == torch.strided):
            continue
        seed = f"{sharding_seed} {index} {each.shape}"
        if random.Random(seed).random() < 0.5:
            leaves[index] = each.detach().clone()
            shard_at_random(leaves[index], seed + "mark")
    return leaves


def compare(op, samples, run, same_strides=False):
    """All samples are recorded before any is read, so that they compile as one program."""
    cases = []
    for sample in samples:
        try:
            want = run(*arguments_of(op, sample, reference))
        except Exception:
            continue
        xm.set_rng_state(SEED)
        # OpInfo would put an accelerator's generator back after the call, and so hide a draw.
        with mock.patch.object(accelerator, "is_chosen", return_value=False):
            got = run(*arguments_of(op, sample, "xla"))
        if xm.get_rng_state() == SEED:  # A sample with dropout, say, cannot be compared.
            read = split_anew(got) if torch_xla.runtime.is_spmd() else got
            cases.append((sample, want, got, read))
    if not cases:
        raise NotApplicableError
    torch_xla.sync()
    for sample, want, got, read in cases:
        try:
            assert_same(read, want, lambda s=sample: run(*arguments_of(op, s, "cpu", widen=True)))
            if same_strides:
                assert moving_strides(got) == moving_strides(want), (
                    f"strides {moving_strides(got)}, expected {moving_strides(want)}"
                )
        except AssertionError as error:
            raise AssertionError(f"{error} for {sample.summary()}") from None


def moving_strides(results):
    tensors = [each for each in tree_leaves(results) if torch.is_tensor(each) and each.numel()]
    return [[s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1] for t in tensors]


def samples_of(op, dtype, limit, **options):
    if dtype not in op.supported_dtypes("cpu"):
        raise NotApplicableError
    return choose(op.sample_inputs("cpu", dtype, **options), limit)


def whatever_the_ties(op, args, kwargs):
    """The values, the elements that the indices pick, and whether those are distinct."""
    results = tree_leaves(op(*args, **kwargs))
    position, x = exceptions.CHOOSE_AMONG_TIES.get(op.full_name), args[0]
    if position is None or kwargs.get("stable") or x.dim() == 0 or x.numel() == 0:
        return results
    dim = args[position] if len(args) > position else kwargs.get("dim", -1)
    indices = results[-1] if results[-1].dim() == x.dim() else results[-1].unsqueeze(dim)
    are_distinct = (indices.sort(dim).values.diff(dim=dim) != 0).all()
    return [*results[:-1], results[-1] * 0, x.gather(dim, indices), are_distinct]


def forward(dtype):
    def check(op, limit):
        compare(op, samples_of(op, dtype, limit), functools.partial(whatever_the_ties, op))

    return check


def reordered(tensor):
    """The same values, with the dims lying in memory in reverse order and with gaps."""
    if not torch.is_tensor(tensor) or tensor.layout != torch.strided or tensor.dim() == 0:
        return tensor
    spaced = tensor.new_zeros(*reversed(tensor.shape), 2)[..., 1]
    return spaced.permute(*reversed(range(tensor.dim()))).copy_(tensor)


def strided(op, limit):
    samples = [sample.transform(reordered) for sample in samples_of(op, torch.float32, limit)]
    compare(
        op,
        samples,
        lambda args, kwargs: op(*args, **kwargs),
        op.full_name not in exceptions.OTHER_STRIDES,
    )


def gradient(op, limit):
    if not op.supports_autograd or torch.float32 not in op.supported_backward_dtypes("cpu"):
        raise NotApplicableError

    def run(args, kwargs):
        inputs = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.requires_grad]
        results = tree_leaves(op(*args, **kwargs))
        outputs = [each for each in results if torch.is_tensor(each) and each.requires_grad]
        seeded = torch.Generator().manual_seed(0)
        slopes = [torch.randn(each.shape, generator=seeded).to(each) for each in outputs]
        return torch.autograd.grad(outputs, inputs, slopes, materialize_grads=True)

    compare(op, samples_of(op, torch.float32, limit, requires_grad=True), run)


def in_place(op, limit):
    if op.inplace_variant is None:
        raise NotApplicableError

    def run(args, kwargs):
        op.inplace_variant(*args, **kwargs)
        return args[0]

    compare(op, samples_of(op, torch.float32, limit), run)


def with_out(op, limit):
    if not op.supports_out:
        raise NotApplicableError

    def run(args, kwargs):
        results = op(*args, **kwargs)
        out = [each.new_empty(0) for each in tree_leaves(results)]
        op(*args, **kwargs, out=out[0] if torch.is_tensor(results) else tuple(out))
        return out

    compare(op, samples_of(op, torch.float32, limit), run)


def errors(op, limit):
    """An error may come as late as the next read, and a bad index is always an IndexError."""
    cases = choose(op.error_inputs("cpu"), 4 * limit) if op.error_inputs_func else []
    if not cases:
        raise NotApplicableError
    for case in cases:
        args, kwargs = arguments_of(op, case.sample_input, "xla")
        with contextlib.suppress(case.error_type, IndexError):
            on_cpu(op(*args, **kwargs))
            torch_xla.sync(wait=True)
            raise SystemError(f"no error, but expected {case.error_regex!r}")


CHECKS = {
    "float32": forward(torch.float32),
    "bfloat16": forward(torch.bfloat16),
    "int64": forward(torch.int64),
    "bool": forward(torch.bool),
    "gradient": gradient,
    "in-place": in_place,
    "out": with_out,
    "strided": strided,
    "errors": errors,
}


def run_check(name, check, limit):
    """Returns the ops that fell back. `limit` is the most samples to try."""
    metrics.clear_counters()
    torch.manual_seed(0)
    # The tolerances are float32's.
    with (
        warnings.catch_warnings(action="ignore"),
        torch.backends.cudnn.flags(True, allow_tf32=False),
    ):
        CHECKS[check](OPS[name], limit)
    return metrics.executed_fallback_ops()
