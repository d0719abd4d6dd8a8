"""Views alias, and are differentiated, exactly as on the CPU."""

import random

import pytest
import torch

import torch_xla
from models import assert_as_eager, assert_close, compiles, randn


def random_view(rng, shape):
    """A function that takes some view of a tensor of this shape."""
    if not shape:
        return lambda x: x.unsqueeze(0)
    dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    start, step = rng.randrange(shape[dim]), rng.randint(1, 3)
    length = rng.randint(1, shape[dim] - start)
    order = rng.sample(range(len(shape)), len(shape))
    return rng.choice(
        [
            lambda x: x.select(dim, start),
            lambda x: x.narrow(dim, start, length),
            lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],
            lambda x: x.permute(order),
            lambda x: x.reshape(-1),
            lambda x: x.unsqueeze(dim),
            lambda x: x.diagonal(0, dim, other) if dim != other else x.detach(),
            lambda x: x.unfold(dim, length, length),
            lambda x: x.clone(),
            lambda x: x.view(torch.int32).view(torch.float32),
        ]
    )


def random_write(rng, shape):
    number, values = rng.randint(-9, 9), randn(*shape, seed=rng.randrange(99)).mul(4).round()
    return rng.choice(
        [
            lambda x: x.fill_(number),
            lambda x: x.add_(number),
            lambda x: x.neg_(),
            lambda x: x.copy_(values),
            lambda x: x.sub_(values.to(x.device)),
            lambda x: torch.mul(values.to(x.device), 2, out=x),
            lambda x: x.masked_fill_(x > 0, number),
            lambda x: x.copy_(x.flatten().flip(0).view(x.shape)),
        ]
    )


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("seed", range(25))
def test_random_programs_of_views_writes_reads_and_cuts(seed):
    rng = random.Random(seed)
    base = torch.arange(120.0).view(rng.choice([(4, 5, 6), (10, 12), (2, 3, 4, 5)]))
    pairs = [(base.to("xla"), base)]
    for _ in range(40):
        ours, eager = rng.choice(pairs)
        (action,) = rng.choices(["view", "write", "read", "cut", "drop"], [8, 8, 2, 2, 1])
        if action == "view":
            view = random_view(rng, eager.shape)
            pairs.append((view(ours), view(eager)))
            assert pairs[-1][0].stride() == pairs[-1][1].stride()
        elif action == "write":
            write = random_write(rng, eager.shape)
            write(ours)
            write(eager)
        elif action == "read":
            assert_close(ours, eager, 0)
        elif action == "cut":
            torch_xla.sync()
        elif len(pairs) > 1:
            pairs.pop(rng.randrange(len(pairs)))
    torch_xla.sync()
    for ours, eager in pairs:
        assert_close(ours, eager, 0)


def transposes_view(x):
    view = x[1:]
    view.t_()
    view[0].mul_(2)
    return x


def transposes_base(x):
    view = x[:2]
    x.t_()
    view.mul_(3)
    return x


def reuses_view_after_base_changes(x):
    view = x[0:2].t_()
    x.mul_(2)
    return view


def restrides_view(x):
    x[1:].as_strided_((2, 2), (1, 3), 1).mul_(5)
    return x


@pytest.mark.parametrize(
    "change", [transposes_view, transposes_base, reuses_view_after_base_changes, restrides_view]
)
def test_gradients_survive_a_change_of_strides(change):
    def gradient(device):
        leaf = randn(3, 3).to(device).requires_grad_()
        result = change(leaf * 1)
        (result * randn(*result.shape, seed=1).to(device)).sum().backward()
        return leaf.grad

    assert_as_eager(gradient)


def test_every_view_op_has_the_gradient_fix():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    not_for_dense_tensors = ("nested", "sparse", "indices", "values", "coalesced")
    # These change the dtype, which is replayed on every device, or have no gradient.
    unaffected = {"view.dtype", "detach", "_fw_primal", "_make_dual", "lift_fresh"}
    missing = set()
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or has_kernel(name, "CompositeImplicitAutograd"):
            continue
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        is_public = not packet.startswith("_test") and packet != "slice_inverse"
        is_dense = not any(word in packet for word in not_for_dense_tensors)
        if op.is_view and is_public and is_dense and not has_kernel(name, "AutogradXLA"):
            missing.add(name.removeprefix("aten::"))
    assert missing <= unaffected


def test_a_moving_offset_does_not_compile_again():
    queue, expected = torch.zeros(4, 12, device="xla"), torch.zeros(4, 12)
    for step in range(8):
        if step == 2:
            before = compiles()
        start, keys = 2 * step % 12, randn(4, 2, seed=step)
        queue[:, start : start + 2] = keys.to("xla")
        expected[:, start : start + 2] = keys
        torch_xla.sync(wait=True)
    assert compiles() == before
    assert_close(queue, expected, 0)


def test_uploads_and_reads_copy():
    host = torch.ones(64)
    uploaded = host.to("xla")
    host.zero_()
    uploaded.cpu().zero_()
    assert uploaded.sum().item() == 64


def test_a_clone_outlives_the_donation_of_its_source():
    weight = torch.ones(256).to("xla")
    snapshot = weight.clone()
    for _ in range(3):
        weight.add_(1)
        torch_xla.sync()
    assert (snapshot.max().item(), weight.max().item()) == (1, 4)


@pytest.mark.parametrize("move", [lambda x: x.to("xla"), lambda x: x.to("xla").half().cpu()])
def test_moves_keep_permuted_strides(move):
    images = randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert move(images).stride() == images.stride()


def test_losses_per_pixel_are_contiguous_whatever_the_target():
    def run(device):
        target = (torch.arange(40) % 3).view(5, 4, 2).to(device).permute(2, 1, 0)
        scores = randn(2, 3, 4, 5).to(device)
        return torch.nn.functional.nll_loss(scores, target, reduction="none").view(2, -1)

    assert_as_eager(run)
