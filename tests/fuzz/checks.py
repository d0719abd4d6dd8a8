"""What must hold of a program.

Errors grow from op to op, so a program that rounds is judged call by call: each against eager on
the inputs that the device gave it, though all ran as one program.
"""

import contextlib
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import torch_xla
from fuzz import oracle, steps
from fuzz.programs import Program


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        arguments = tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
        returned = op(*args, **(kwargs or {}))
        results = [each.clone() for each in tree_leaves(returned) if torch.is_tensor(each)]
        if not op.is_view and "empty" not in op.name() and op.namespace == "aten":
            self.made.append((op, arguments, results))
        return returned


def _on_cpu(each):
    if isinstance(each, torch.device):
        return torch.device("cpu")
    return each.cpu() if torch.is_tensor(each) else each


def _has_denormals(calls):
    tensors = (each for _, _, results in calls.made for each in results)
    return any(
        (
            (x != 0)
            & (x.double().abs() < torch.finfo(torch.float32 if x.itemsize < 8 else x.dtype).tiny)
        ).any()
        for x in tensors
        if x.is_floating_point()
    )


def bit_for_bit(program):
    with Calls() as calls:
        expected = program.run("cpu")
    if _has_denormals(calls):
        return
    found = program.run("xla")
    torch_xla.sync()
    for index, (ours, theirs) in enumerate(zip(map(_on_cpu, found), expected, strict=True)):
        if not (is_same := oracle.same(ours, theirs)).all():
            yield "bits", f"result {index} has {ours[~is_same][0]} for {theirs[~is_same][0]}"


def call_by_call(program):
    with Calls() as calls:
        program.run("xla")
    torch_xla.sync()
    for op, arguments, results in calls.made:
        if not op.has_kernel_for_dispatch_key("CPU") and "fused_attention" in op.name():
            continue
        if text := oracle.complaint(op, tree_map(_on_cpu, arguments), list(map(_on_cpu, results))):
            yield op.name(), text


def identity(program):
    holds = steps.IDENTITIES[program.identity]
    last = program.run("xla")[0]
    if last.is_floating_point():
        found = holds(last)
        torch_xla.sync()
        with oracle.flushing_denormals():
            expected = holds(last.cpu())
        if (expected & holds(last.cpu()) & ~found.cpu()).any():
            yield program.identity, "it holds in eager"


def refusals(program):
    for step, values in program.refused:
        try:
            found = step.apply([each.to("xla") for each in values]).cpu()
        except RuntimeError:
            continue
        # As on CUDA, 16-bit floats may meet a number in float32.
        with contextlib.suppress(RuntimeError):
            if found.is_floating_point():
                expected = step.apply([each.float() for each in values]).to(found.dtype)
                if torch.allclose(found, expected, rtol=0.02, equal_nan=True):
                    continue
        yield step.name, f"eager refuses the number {step.number}"


def findings(seed):
    """Each is a subject and a text."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = Program(seed)
        try:
            program.run("cpu")
        except RuntimeError:  # It has no gradient.
            return []
        checks = bit_for_bit if program.is_exact else call_by_call, identity, refusals
        return [
            (subject, f"seed {seed}: {text}, in {program}")
            for check in checks
            for subject, text in check(program)
        ]
