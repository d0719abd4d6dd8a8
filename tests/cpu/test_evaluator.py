"""What the evaluator does to save memory and passes over it, none of which may change a bit."""

import random
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ranks
import torch_xla
from models import assert_as_eager, assert_close, on_cpu, randn

MB = 1 << 20


def rise_of_the_peak(work):
    torch_xla.sync(wait=True)
    torch.xla.reset_peak_memory_stats()
    before = torch.xla.memory_allocated()
    results = work()
    torch_xla.sync(wait=True)
    return on_cpu(results), torch.xla.max_memory_allocated() - before


def gated_layers(device, after_each_layer=lambda: None):
    """Autograd saves six values of 8 MB for each layer, of which two come from products."""
    x = randn(1 << 16, 32).to(device)
    weights = [(randn(2, 32, 32, seed=i) / 6).to(device).requires_grad_() for i in range(7)]

    def step():
        y = x
        for gate, up in weights:
            y = (F.silu(y @ gate) * (y @ up).tanh().mul(2)).clamp(-1, 1)
            after_each_layer()
        return torch.autograd.grad(y.square().mean(), weights)

    return step


def _recomputed_and_held():
    return [rise_of_the_peak(gated_layers("xla", cut)) for cut in (lambda: None, torch_xla.sync)]


def test_a_large_step_computes_cheap_values_again_in_place_of_holding_them():
    (grads, lean), (held_grads, held) = ranks.in_process(_recomputed_and_held)
    assert held > 7 * 5 * 8 * MB
    assert lean < 7 * 3 * 8 * MB
    assert_close(grads, held_grads, 0)
    assert_close([1e3 * x for x in grads], [1e3 * x for x in gated_layers("cpu")()], 1e-4)


def normalised_layers(device, is_turned, cut=lambda: None):
    """An RMS norm as libraries write it. Autograd saves its input, and two multiples of that."""
    x = randn(32, 1 << 13).to(device)
    x = x.T if is_turned else x.T.contiguous()
    weights = [(1 + randn(32, seed=i) / 4).to(device).requires_grad_() for i in range(8)]

    def step():
        y = x
        for weight in weights:
            scaled = y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            cut()
            y = F.silu(weight * scaled + 0.5)
        return torch.autograd.grad(y.mean(), weights)

    return step


def _inlined_and_held(is_turned):
    cuts = lambda: None, torch_xla.sync
    return [rise_of_the_peak(normalised_layers("xla", is_turned, cut)) for cut in cuts]


@pytest.mark.parametrize("is_turned", [False, True])
def test_values_a_few_multiplications_from_another_are_never_held(is_turned):
    (grads, lean), (held_grads, held) = ranks.in_process(_inlined_and_held, is_turned)
    assert lean < 8 * 1.5 * MB < 8 * 2 * MB < held
    assert_close(grads, held_grads, 0)
    assert_close(grads, normalised_layers("cpu", is_turned)(), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_values_with_several_readers_behind_views_give_eagers_bits(dtype):
    shapes = [(384, 512), (8, 48, 512), (8, 48, 4, 128), (512, 384), (1, 384, 1, 512), (-1,)]

    def program(device):
        chance, results = random.Random(0), []

        def row_for(x):
            return randn(x.size(-1), seed=chance.randrange(9)).to(device, dtype)

        def with_an_earlier(x):
            return x - chance.choice([each for each in values if each.shape == x.shape])

        def in_place(x):
            return (x * 1).add_(row_for(x))

        ops = [lambda x: x * row_for(x), lambda x: x + 0.25, with_an_earlier, in_place]
        ops += lambda x: x.reshape(chance.choice(shapes)), lambda x: x.transpose(0, -1)
        ops += (
            lambda x: x.where(x > 0, x * 2),
            lambda x: x - x.amax(0),
            lambda x: x.float().to(dtype),
        )
        for seed in range(25):
            values = [randn(384, 512, seed=seed).to(device, dtype)]
            for _ in range(12):
                values.append(chance.choice(ops)(chance.choice(values[-3:])))
            results += values[-1], values[-2].amin(-1), chance.choice(values)
        values.clear()
        torch_xla.sync()
        return results

    assert_as_eager(program, 0)


def _loss_whole_and_cut():
    hidden, labels = randn(1024, 8).to("xla"), torch.arange(1024).to("xla")
    weight = randn(8, 4096).to("xla").requires_grad_()

    def step(cuts):
        scores = F.log_softmax(hidden @ weight, -1)
        if cuts:
            scores.register_hook(lambda grad: torch_xla.sync())
        loss = F.nll_loss(scores, labels)
        del scores
        return torch.autograd.grad(loss, weight)

    return [rise_of_the_peak(lambda cuts=cuts: step(cuts)) for cuts in (False, True)]


def test_a_loss_over_many_classes_holds_one_array_of_scores():
    (grad, rise), (cut_grad, _) = ranks.in_process(_loss_whole_and_cut)
    assert rise < 1.1 * 16 * MB
    assert_close(grad, cut_grad, 0)


def _projections_under_autocast():
    x = randn(1 << 15, 64).to("xla")
    weights = [randn(16, 64, seed=i).to("xla").requires_grad_() for i in range(4)]

    def step(cut):
        loss = 0
        for weight in weights:
            with torch.autocast("xla"):
                loss = loss + F.linear(x, weight).square().mean()
            cut()
        return torch.autograd.grad(loss, weights)

    return [rise_of_the_peak(lambda cut=cut: step(cut)) for cut in (lambda: None, torch_xla.sync)]


def test_projections_of_one_value_share_its_cast():
    (grads, shared), (cut_grads, apart) = ranks.in_process(_projections_under_autocast)
    assert apart - shared > 2 * 4 * MB
    assert_close(grads, cut_grads, 0)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.AdamW, {"fused": True}), (torch.optim.SGD, {"momentum": 0.9, "maximize": True})],
)
def test_clipping_within_the_update_gives_what_clipping_before_it_does(kind, options, narrow):
    def train(device, cut=lambda: None):
        weights = [randn(3, 1 + 37 * i, seed=i).to(device).requires_grad_() for i in range(30)]
        optimizer, seen = kind(weights, 0.1, **options), []
        for step in range(2):
            for i, weight in enumerate(weights):
                grad = randn(*weight.shape, seed=i + step) * (1e-38 if i == 5 else 1)
                weight.grad = (grad.bfloat16() if narrow and i % 3 else grad).to(device).float()
            seen.append(weights[7].grad.clone())
            torch.nn.utils.clip_grad_norm_(weights, 50.0)
            seen.append(weights[8].grad.clone())
            cut()
            optimizer.step()
            torch_xla.sync()
            seen += [weight.grad for weight in weights]
        return on_cpu([weights, seen])

    found = train("xla")
    assert_close(found, train("xla", torch_xla.sync), 0)
    assert_close(found, train("cpu"), 1e-5)


def _pieces_of_a_flat_buffer():
    flat = torch.arange((1 << 20) + 1.0).to("xla")
    starts = range(3, 1 << 19, 1 << 14)
    return rise_of_the_peak(lambda: [flat[i : i + 35].view(5, 7).clone() for i in starts])


def test_a_piece_of_a_flat_buffer_costs_its_own_size():
    pieces, rise = ranks.in_process(_pieces_of_a_flat_buffer)
    assert rise < MB
    assert_close(
        pieces, [torch.arange(i, i + 35.0).view(5, 7) for i in range(3, 1 << 19, 1 << 14)], 0
    )


@pytest.mark.usefixtures("no_fallback")
def test_gathers_and_scatters_on_values_in_any_order_in_memory():
    def program(device):
        chance, results = random.Random(0), []
        for _ in range(40):
            order = chance.sample(range(4), 4)
            x = randn(3, 4, 5, 6).to(device).permute(order) * 2
            dim = chance.randrange(4)
            places = torch.tensor(chance.choices(range(x.size(dim)), k=7)).to(device)
            picked = x.index_select(dim, places)
            results += picked, x.new_zeros(x.shape).index_add(dim, places, picked)
            results.append(x.index_add(dim, places, picked))
        torch_xla.sync()
        return results

    assert_as_eager(program)


def sums_of_rows(device):
    chance, results = random.Random(0), []
    for seed in range(40):
        width, count = chance.choice([8, 13, 16, 32, 64, 100, 128]), chance.randrange(2100, 2600)
        table, source = (randn(chance.choice([1, 50, 5000]), width, seed=seed + i) for i in (0, 1))
        table, source = table.to(device), source.to(device)
        source = chance.choice([source, table, source.t().contiguous().t(), source.repeat(1, 2)])
        targets, places = (chance.choices(range(len(x)), k=count) for x in (table, source))
        targets = torch.tensor(chance.choice([list, sorted])(targets), device=device)
        rows = source[:, :width][torch.tensor(places, device=device)]
        factors = [1e-39, randn(count, 1).to(device), randn(width).to(device)]
        factor = chance.choice([None, *factors])
        if factor is not None:
            rows = chance.choice([rows * factor, factor * rows])
        start = chance.choice([table, torch.zeros_like(table)])
        results.append(start.index_add(0, targets, rows))
        results += chance.choice([[], [], [], [rows]])
    return on_cpu(results)


def _sums_of_rows_on(threads):
    torch.set_num_threads(threads)
    return sums_of_rows("xla")


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_that_are_summed_where_they_lie_give_eagers_bits(threads):
    assert_close(ranks.in_process(_sums_of_rows_on, threads), sums_of_rows("cpu"), 0)


def _weighted_bags():
    table, indices = randn(1 << 15, 64).to("xla"), torch.arange(1 << 14).view(-1, 64).to("xla")
    weights = torch.ones(indices.shape).to("xla")
    return rise_of_the_peak(
        lambda: F.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)
    )


def test_a_bag_never_holds_its_rows():
    sums, rise = ranks.in_process(_weighted_bags)
    assert rise < MB
    assert_close(sums, randn(1 << 15, 64)[: 1 << 14].view(-1, 64, 64).sum(1))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64])
def test_sorts_of_integers_are_stable_however_they_are_spread(dtype):
    def program(device):
        chance, source, results = random.Random(0), torch.Generator().manual_seed(0), []
        for _ in range(40):
            dims = chance.sample([1, 3, chance.choice([2, 16, 17, 300, 9000])], 3)
            x = torch.randint(-(1 << 63), (1 << 63) - 1, dims, generator=source)
            skewed = x >> torch.randint(64, dims, generator=source)
            x = chance.choice([x, x >> chance.randrange(64), x % 3, x & (255 << 40), skewed])
            options = {"dim": dims.index(max(dims)), "descending": chance.random() < 0.5}
            results.append(list(x.to(dtype).to(device).sort(stable=True, **options)))
        return results

    assert_as_eager(program, 0)


def bits(x):
    return x.cpu().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_gradients_of_many_windows_add_up_to_eagers_bits(dtype):
    """Negative zeros too, which adding a window's surroundings would erase."""

    def program(device):
        chance, results = random.Random(0), []
        for seed in range(12):
            x = randn(3, 33, 24, 17).to(device, dtype).requires_grad_()
            windows = [
                x[:, chance.randrange(3)] if chance.random() < 0.7 else x[:, :, start : start + 2]
                for start in chance.choices(range(3), k=chance.randint(2, 6))
            ]
            windows.insert(chance.randint(0, 6), x * 2 if seed % 3 == 0 else x[:, 0])
            slopes = [
                randn(*each.shape, seed=i).clamp(min=0).neg() for i, each in enumerate(windows)
            ]
            results += torch.autograd.grad(windows, x, [each.to(device, dtype) for each in slopes])
        torch_xla.sync()
        return [bits(each) for each in results]

    assert_as_eager(program, 0)


def cut_and_joined(x, chance, operand):
    """Cuts `x` along a dim, as rotary embeddings and gates do, and joins what it makes of that."""
    dim = chance.randrange(x.dim())
    size = x.size(dim)
    cuts = sorted(chance.choices(range(size + 1), k=chance.randint(1, 3)))
    cuts = chance.choice([cuts, [size // 2], [size // 3, size - size // 3]])
    ops = [lambda y: y, lambda y: -y, lambda y: y * operand(y), lambda y: y.float().to(y.dtype)]
    ends = list(zip([0, *cuts], [*cuts, size], strict=True))
    parts = [x.narrow(dim, start, end - start) for start, end in chance.sample(ends, len(ends))]
    y = torch.cat([chance.choice(ops)(part) for part in parts], dim)
    for op in chance.choices([*ops, lambda y: y + x * operand(x)], k=chance.randint(0, 3)):
        y = op(y)
    return y


def unstacked_and_stacked(x, chance, operand):
    """As attention does with the queries, keys and values of one product."""
    x = x.unflatten(-1, (2, -1))
    order = chance.sample(range(x.dim()), x.dim())
    dim = order.index(x.dim() - 2)
    x = x.permute(order)
    parts = x.unbind(dim) if chance.random() < 0.5 else [x.select(dim, i) for i in range(2)]
    y = torch.stack([parts[1] * operand(parts[1]), parts[0]], dim)
    return y.permute([order.index(each) for each in range(y.dim())]).flatten(-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_joins_and_the_gradients_of_their_parts_give_eagers_bits(dtype):
    def program(device):
        chance, results = random.Random(0), []

        def operand(x):
            dims = [chance.choice([size, size, 1]) for size in x.shape]
            return randn(*dims, seed=chance.randrange(9)).to(device, dtype)

        for seed in range(30):
            dims = chance.choice([(3, 70, 6, 64), (1, 250, 4, 74), (4, 17, 1100)])
            leaf = randn(*dims, seed=seed).to(device, dtype).requires_grad_()
            x = leaf.transpose(0, 1) if seed % 2 else leaf
            for _ in range(2):
                x = chance.choice([cut_and_joined] * 2 + [unstacked_and_stacked])(
                    x, chance, operand
                )
            slope = randn(*x.shape).clamp(min=0).neg().to(device, dtype)
            results += x.detach(), *torch.autograd.grad(x, leaf, slope)
        del x
        torch_xla.sync()
        return [bits(each) for each in results]

    assert_as_eager(program, 0)


def _rotary_embedding_and_its_gradient():
    x = randn(4, 512, 8, 64).to("xla").requires_grad_()
    slope, (cos, sin) = randn(4, 512, 8, 64).to("xla"), randn(2, 512, 64).to("xla")

    def rotated():
        heads = x.transpose(1, 2)
        turned = heads * cos + torch.cat([-heads[..., 32:], heads[..., :32]], -1) * sin
        return turned.transpose(1, 2)

    return [
        rise_of_the_peak(work)[1]
        for work in (lambda: rotated().detach(), lambda: torch.autograd.grad(rotated(), x, slope))
    ]


def test_a_rotary_embedding_and_its_gradient_hold_only_their_results():
    assert max(ranks.in_process(_rotary_embedding_and_its_gradient)) < 1.1 * 4 * MB


def test_the_gradients_of_one_projection_may_be_used_apart_and_joined():
    def program(device):
        x = randn(2, 70, 3 * 48).to(device).requires_grad_()
        heads = [each.unflatten(2, (3, 16)).transpose(1, 2) for each in x.split(48, 2)]
        y = F.scaled_dot_product_attention(*heads)
        whole, *parts = torch.autograd.grad(y, [x, *heads], randn(*y.shape).to(device))
        results = whole * 2, parts[0].neg_(), parts[1] + parts[2]
        del whole, parts
        torch_xla.sync()
        return results

    assert_as_eager(program, 2e-4)


def test_joins_of_windows_of_one_array_which_may_overlap():
    def program(device):
        chance, results = random.Random(0), []
        for seed in range(150):
            x = randn(*chance.choice([(4,), (6, 4), (2, 4, 6)]), seed=seed).to(device) * 2
            x = x.permute(chance.sample(range(x.dim()), x.dim()))
            cut, length = chance.randrange(x.dim()), chance.choice([1, 2])
            starts = range(0, x.size(cut) - length + 1, chance.choice([1, 2]))
            starts = starts[:: chance.choice([1, 1, -1])][: chance.choice([2, 2, 6])]
            join = chance.choice([torch.cat, torch.stack])
            dim = chance.choice([cut, chance.randrange(x.dim())])
            y = join([x.narrow(cut, start, length) for start in starts], dim)
            del x
            y[0] = 7
            results.append(y + torch.arange(y.numel(), device=device).view(y.shape))
            del y
        # It has as many elements as its array, and yet must not be updated there.
        x = torch.arange(4, device=device) * 2
        results.append(torch.stack([x[:2], x[1:3]], 1))
        del x
        results[-1][0] = 7
        torch_xla.sync()
        return results

    assert_as_eager(program, 0)


def _wrapped_around():
    x = randn(8, 16, 126, 126).to("xla")
    return rise_of_the_peak(lambda: F.pad(x, (1, 1, 1, 1), "circular").flatten())


def test_a_window_is_copied_within_its_own_array_in_place():
    padded, rise = ranks.in_process(_wrapped_around)
    assert rise < 1.1 * 8 * MB
    assert_close(padded, F.pad(randn(8, 16, 126, 126), (1, 1, 1, 1), "circular").flatten(), 0)


def small_work_on_a_large_buffer(x):
    places, rows = torch.tensor([9, 400, 3], device=x.device), randn(3, 64).to(x)
    earlier = x[1, 5:8].clone()
    x[1, 5:8] = rows
    x[0][places] = x[1].unfold(0, 20, 1)[places].amax(-1)
    x[1, ::3].index_add_(0, places, rows)
    x.view(2048, 2048).diagonal().neg_()
    return earlier, x[:, ::5, ::3][:, places], x[0].index_select(0, places), x[1, :30].clone()


def _small_work_on_the_device(dtype):
    x = randn(2, 1 << 15, 64).to("xla", dtype)
    return rise_of_the_peak(lambda: small_work_on_a_large_buffer(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_work_never_copies_a_large_buffer(dtype):
    results, rise = ranks.in_process(_small_work_on_the_device, dtype)
    assert rise < MB
    assert_close(results, small_work_on_a_large_buffer(randn(2, 1 << 15, 64).to(dtype)), 0)


def _heads_of_one_of_a_stack():
    product = randn(64, 16, 3, 256).to("xla")

    def largest():
        stack = product.permute(2, 0, 1, 3).contiguous()
        return stack[1].view(64, 16, 4, 64).amax((0, 3))

    return rise_of_the_peak(largest)


def test_a_view_of_one_of_a_stack_copies_none_of_the_others():
    largest, rise = ranks.in_process(_heads_of_one_of_a_stack)
    assert rise < MB
    assert_close(largest, randn(64, 16, 3, 256)[:, :, 1].view(64, 16, 4, 64).amax((0, 3)), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_long_formulas_give_eagers_bits_in_any_layout(dtype):
    """Only ops that round once are drawn. The sizes lie on both sides of a chain's pieces."""
    special = torch.tensor([0, -0.0, 1, torch.inf, -torch.inf, torch.nan, 1e-40, 2e-7, 3e38])
    comparisons = [torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne]

    def program(device):
        chance, results = random.Random(0), []

        def fresh(*dims):
            x = randn(*dims, seed=chance.randrange(99))
            picks = special[(x.abs() * 1e3).long() % len(special)]
            return torch.where(x.abs() > 1.5, picks, x).to(device, dtype)

        def test(a, b):
            found = chance.choice(comparisons)(a, b)
            return chance.choice([found, found, found & (a > 0), (b < 1) | found, ~found])

        ops = [torch.add, torch.sub, torch.mul, torch.div]
        ops += lambda a, b: -a, lambda a, b: a.abs(), lambda a, b: a + 0.5, lambda a, b: a.floor()
        # Which of two zeros is the greater is left open.
        ops += lambda a, b: a.maximum(b) + 0.25, lambda a, b: a.minimum(b) - 0.25
        ops += lambda a, b: torch.where(test(a, b), a, b), lambda a, b: a * test(b, a)
        for _ in range(60):
            rows, width = chance.choice([(1, 1024), (3, 1100), (37, 72), (40, 130), (300, 5)])
            values = [fresh(rows, 1), fresh(width), fresh(width, rows).T, fresh(rows, width)]
            for _ in range(chance.randint(1, 14)):
                pair = chance.sample([values[-1], chance.choice(values)], 2)
                values.append(chance.choice(ops)(*pair))
            results.append(values[-1])
        del values, pair
        torch_xla.sync()
        return [bits(x.cpu().nan_to_num(7, torch.inf, -torch.inf)) for x in results]

    assert_as_eager(program, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
def test_reductions_give_the_same_bits_in_any_layout(dtype):
    chance = random.Random(0)
    for seed in range(40):
        dims = [chance.choice(each) for each in ([1, 3], [2, 3, 4, 19], [9, 40], [31, 64])]
        order, reduced = chance.sample(range(4), 4), chance.sample(range(4), chance.randint(1, 4))
        reduce = chance.choice([torch.sum, torch.sum, torch.amax])
        x = (randn(*dims, seed=seed) * 99).to(dtype)
        turned = x.permute(order).contiguous().to("xla").movedim((0, 1, 2, 3), order)
        found = reduce(turned.abs() if seed % 2 else turned, reduced).cpu()
        x = x.abs() if seed % 2 else x
        assert torch.equal(found, reduce(x.to("xla"), reduced).cpu())
        torch.testing.assert_close(found, reduce(x.double(), reduced).to(dtype))


def _sum_of_a_repeated_transpose():
    x = randn(256, 256).to("xla")
    return rise_of_the_peak(lambda: x.T.expand(200, -1, -1).sum())[1]


def test_a_sum_across_the_order_in_memory_never_holds_repeated_elements():
    assert ranks.in_process(_sum_of_a_repeated_transpose) < 8 * MB


def test_chains_in_bfloat16_round_after_every_op():
    def program(device):
        chance, results = random.Random(0), []
        for _ in range(30):
            values = [randn(5, 77, seed=seed).bfloat16().to(device) for seed in range(2)]
            for _ in range(chance.randint(1, 12)):
                a, b = chance.choices(values[-4:], k=2)
                op = chance.choice([torch.add, torch.mul, torch.sub, torch.maximum])
                values.append(op(a, b) if chance.random() < 0.8 else torch.where(a > 0, a, b))
            results += values[-1], chance.choice(values).float()
        del values, a, b
        torch_xla.sync()
        return results

    assert_as_eager(program, 0)


@pytest.mark.parametrize("name", ["log", "log1p", "expm1"])
def test_functions_of_formulas_are_within_a_few_roundings(name):
    every_size = torch.arange(0, 0x7F800001, 20011, dtype=torch.int32).view(torch.float32)
    special = torch.tensor([0, 1e-45, 1, torch.inf, torch.nan, torch.finfo().max, 88.7, 88.8])
    x = torch.cat([every_size, special, 1 + 1e-3 * randn(999)])
    x = torch.cat([x, -x])
    got, want = getattr(torch, name)(x.to("xla")).cpu(), getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(got, want, rtol=3.6e-7, atol=0, equal_nan=True)
    assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())


@pytest.mark.parametrize("bits_of_quotient", [0, 10, 24, 27, 40])
def test_remainders_are_exact(bits_of_quotient):
    divisors = randn(5000) * 10 ** (8 * randn(5000, seed=1)).clamp(-30, 20)
    multiples = divisors * (randn(5000, seed=2).clamp(-1, 1) * 2**bits_of_quotient).round()
    x = torch.stack([multiples, multiples.nextafter(0 * divisors), multiples + divisors / 3])
    divisors[-3:] = torch.tensor([torch.inf, 1e-44, 3e38])
    exact = np.fmod(x.double().numpy(), divisors.double().numpy())
    got = x.to("xla").fmod(divisors.to("xla"))
    assert torch.equal(bits(got), bits(torch.from_numpy(exact).float()))


def _attention_to_repeated_heads():
    query, cache = randn(2, 16, 1, 64).to("xla"), randn(2, 2, 1024, 64).to("xla")

    def attend():
        repeated = cache.repeat_interleave(8, 1)
        return F.scaled_dot_product_attention(query, repeated, repeated)

    return rise_of_the_peak(attend)[1]


@pytest.mark.parametrize("channels", [2, 24])
def test_a_depthwise_tap_on_the_padding_adds_nothing(channels):
    weight = torch.ones(channels, 1, 3, device="xla")
    weight[..., 0] = torch.inf
    found = F.conv1d(torch.ones(channels, 30, device="xla"), weight, padding=1, groups=channels)
    assert found.tolist() == [[2] + [torch.inf] * 29] * channels


def test_attention_reads_repeated_heads_where_they_lie():
    assert ranks.in_process(_attention_to_repeated_heads) < MB


def _sleeps_and_new_threads_while_acting():
    """As an agent does: a small network on one observation, whose answer is needed at once."""
    torch.set_num_threads(4)
    weights = [(randn(256, 16).to(each), randn(300, 256).to(each)) for each in ("xla", "cpu")]

    def act(observation, first, second):
        return F.linear(F.linear(observation, first).tanh(), second).softmax(-1).argmax().item()

    def counts():
        threads = list(Path("/proc/self/task").iterdir())
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, len(threads)

    seen = randn(200, 16)
    before = counts()
    actions = [act(each.to("xla"), *weights[0]) for each in seen]
    after = counts()
    assert actions == [act(each, *weights[1]) for each in seen]
    return after[0] - before[0], after[1] - before[1]


def test_a_small_network_runs_on_the_thread_that_reads_it_and_on_no_other():
    sleeps, new_threads = ranks.in_process(_sleeps_and_new_threads_while_acting)
    assert sleeps < 100
    assert new_threads == 0
