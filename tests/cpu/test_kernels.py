"""The ops that have kernels of Lockstep's own, at sizes that leave every kind of remainder.

test_plain.py runs these again without the kernels, and with narrower vectors and more threads.
"""

import functools
import itertools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import torch_xla
from models import (
    assert_as_eager,
    assert_close,
    assert_differentiates,
    compiles,
    loss_of,
    mlp,
    randn,
)

pytestmark = pytest.mark.usefixtures("no_fallback")

ADDS_BIAS_BEFORE_ROUNDING = os.environ.get("LOCKSTEP_HOST_KERNELS") != "0"


def with_options(function, *args, **kwargs):
    return lambda *inputs: function(*inputs, *args, **kwargs)


def assert_differentiates_in(dtype, cases):
    """The oracle for bfloat16 is float32 on the same numbers, which is closer to the truth."""

    def in_dtype(op):
        return lambda *inputs: op(*(x.to(dtype) if x.is_xla else x for x in inputs)).float()

    assert_differentiates(
        [(in_dtype(op), *(x.to(dtype).float() for x in inputs)) for op, *inputs in cases],
        2e-4 if dtype.itemsize > 2 else 6e-2,
    )


def test_matrix_products():
    chance, cases = random.Random(0), []
    for _ in range(24):
        rows, depth, columns = (chance.choice([4, 7, 16, 33, 100, 290, 530]) for _ in range(3))
        batch = chance.choice([(), (), (3,), (2, 2)]) if rows * columns < 20_000 else ()
        left = (
            randn(*batch, depth, rows).mT if chance.random() < 0.5 else randn(*batch, rows, depth)
        )
        right = randn(*batch, columns, depth, seed=1).mT
        cases.append(
            (
                torch.matmul,
                left / depth**0.5,
                right if chance.random() < 0.5 else right.contiguous(),
            )
        )
    assert_differentiates(cases)


def test_many_tiny_products():
    chance, cases = random.Random(0), []
    for _ in range(16):
        rows, depth, columns = (chance.choice([1, 2, 3, 4, 9]) for _ in range(3))
        batch = chance.choice([(16,), (37,), (5, 7), (3000,)])
        left = (
            randn(*batch, depth, rows).mT if chance.random() < 0.5 else randn(*batch, rows, depth)
        )
        right = randn(*chance.choice([batch, batch[-1:]]), columns, depth, seed=1).mT
        cases.append((torch.matmul, left, right if chance.random() < 0.5 else right.contiguous()))
    assert_differentiates(cases)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(rank, transposed):
    chance, cases = random.Random(rank), []
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    for _ in range([6, 20, 10][rank - 1]):
        inputs, outputs = (chance.choice([1, 3, 8, 17, 40] if rank < 3 else [2, 17]) for _ in "io")
        groups = chance.choice([1, 1, 1, 2])
        kernel, stride, dilation = (
            [chance.choice(c) for _ in range(rank)] for c in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
        )
        options = {"stride": stride, "dilation": dilation, "groups": groups}
        options["padding"] = [chance.randrange(4) for _ in range(rank)]
        if transposed:
            options["output_padding"] = [
                chance.randrange(max(each)) for each in zip(stride, dilation, strict=True)
            ]
        image = randn(
            chance.choice([1, 3]), groups * inputs, *(chance.randrange(9, 15) for _ in kernel)
        )
        sides = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        weight = randn(*sides, *kernel, seed=1) / 8
        cases.append((with_options(function, **options), image, weight, randn(groups * outputs)))
    assert_differentiates(cases)


def test_convolutions_by_one_tap():
    chance, cases = random.Random(0), []
    for _ in range(24):
        sides = chance.choice([(1,), (1, 1), (1, 2), (5, 7), (2, 3, 4), (40, 39)])
        inputs, outputs = (chance.choice([1, 3, 16, 45, 130]) for _ in "io")
        image = randn(chance.choice([1, 3, 4]), inputs, *sides) / 8
        weight = randn(outputs, inputs, *[1] * len(sides), seed=1)
        cases.append((getattr(F, f"conv{len(sides)}d"), image, weight))
    assert_differentiates(cases)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_convolutions_in_wide_groups(dtype):
    chance, cases = random.Random(0), []
    for _ in range(10):
        rank, groups = chance.choice([1, 2, 2, 3]), chance.choice([2, 3, 6, 13])
        inputs, outputs = (chance.choice([12, 16, 17, 24, 35] if rank < 3 else [17]) for _ in "io")
        kernel, stride, dilation = (
            [chance.choice(c) for _ in range(rank)] for c in ([1, 3, 3, 4], [1, 1, 2], [1, 1, 2])
        )
        options = {"stride": stride, "dilation": dilation, "groups": groups}
        options["padding"] = [chance.randrange(3) for _ in range(rank)]
        transposed = chance.random() < 0.3
        function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        # Small, since only the device rounds the slopes that a weight's gradient sums.
        image = randn(2, groups * inputs, *(chance.randrange(7, 13) for _ in kernel)) / 8
        sides = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        weight = randn(*sides, *kernel, seed=1) / 16
        cases.append((with_options(function, **options), image, weight, randn(groups * outputs)))
    # As speech models encode positions: most windows reach into the padding.
    of_speech = with_options(F.conv1d, padding=32, groups=4)
    cases.append((of_speech, randn(2, 41, 64).mT, randn(64, 16, 64, seed=1) / 16))
    assert_differentiates_in(dtype, cases)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_convolutions_whose_windows_are_patches(dtype):
    cases = []
    for channels, patch, counts in [
        (3, (7, 9), (3, 2)),
        (1, (130,), (5,)),
        (5, (2, 4, 5), (3, 1, 2)),
    ]:
        weight = randn(21, channels, *patch, seed=1) / 16
        forward, transposed = (getattr(F, f"conv{way}{len(patch)}d") for way in ("", "_transpose"))
        # With a remainder, the windows no longer cover the image.
        for rest in (0, 1):
            sides = [side * count + rest for side, count in zip(patch, counts, strict=True)]
            image = randn(2, channels, *sides)
            cases.append((with_options(forward, stride=patch), image, weight, randn(21)))
            cases.append((with_options(forward, stride=patch, padding=1), image, weight))
            upsample = with_options(transposed, stride=patch, output_padding=rest)
            cases.append((upsample, randn(2, 21, *counts), weight, randn(channels)))
    # These span a word's embedding, and slide over the words.
    for options in [{}, {"stride": (2, 3), "padding": (2, 0)}, {"dilation": (2, 1)}]:
        of_words = randn(9, 2, 3, 50, seed=1) / 16
        cases.append((with_options(F.conv2d, **options), randn(3, 2, 11, 50), of_words))
    of_words = with_options(F.conv_transpose2d, stride=(1, 3), output_padding=(0, 2))
    cases.append((of_words, randn(3, 9, 11, 1), randn(9, 2, 3, 50, seed=1) / 16))
    assert_differentiates_in(dtype, cases)


@pytest.mark.parametrize("side", [2, 3, 4])
def test_two_taps_with_a_stride_of_two_and_padding(side):
    """Beside a window that is larger than its image, XLA's simplifier would abort on these."""
    upsample = with_options(F.conv_transpose2d, None, (3, 2), 1, (1, 0))
    convolve = with_options(F.conv2d, None, (5, 2), (2, 1), (2, 1))
    assert_differentiates(
        [
            (upsample, randn(2, 3, 1, side), randn(3, 4, 3, 2, seed=1)),
            (convolve, randn(2, 1, 16, 2 * side - 2), randn(4, 1, 5, 2, seed=1)),
        ]
    )


@pytest.mark.parametrize("channels", [1, 2, 3, 5, 8, 43])
def test_depthwise_convolutions(channels):
    chance, cases = random.Random(channels), []
    for _ in range(12):
        rank = chance.choice([1, 2, 2, 3])
        kernel, stride, dilation = (
            [chance.choice(c) for _ in range(rank)] for c in ([1, 2, 5], [1, 1, 1, 2, 3], [1, 1, 2])
        )
        kernel[-1] = chance.choice([kernel[-1], 3, 7, 11])
        options = {"stride": stride, "dilation": dilation, "groups": channels}
        options["padding"] = [chance.randrange(4) for _ in range(rank)]
        function = getattr(F, f"conv{chance.choice(['', '', '_transpose'])}{rank}d")
        image = randn(2, channels, *[9] * (rank - 1), chance.randrange(21, 170))
        weight = randn(channels, 1, *kernel, seed=1) / 4
        cases.append((with_options(function, **options), image / 4, weight, randn(channels)))
    for sides, kernel in ((4, 30, 1), (2, 5, 1)), ((30, 1, 1), (5, 1, 1)):
        signal, weight = randn(2, channels, *sides), randn(channels, 1, *kernel, seed=1)
        cases.append((with_options(F.conv3d, groups=channels), signal, weight))
    assert_differentiates(cases)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_convolutions_in_narrow_groups(width):
    chance, cases = random.Random(width - 1), []
    for _ in range(24 if width == 1 else 10):
        rank, groups = chance.choice([1, 2, 2]), chance.choice([2, 7, 16, 43])
        channels = groups * width
        kernel, stride, dilation = (
            [chance.choice(c) for _ in range(rank)] for c in ([1, 3, 4, 7], [1, 1, 2, 3], [1, 1, 2])
        )
        options = {"stride": stride, "dilation": dilation, "groups": groups}
        options["padding"] = [chance.randrange(4) for _ in range(rank)]
        function = getattr(F, f"conv{chance.choice(['', '', '_transpose'])}{rank}d")
        image = randn(chance.choice([1, 3]), channels, *(chance.randrange(13, 24) for _ in kernel))
        weight = randn(channels, width, *kernel, seed=1) / 8
        cases.append((with_options(function, **options), image, weight, randn(channels)))
    of_volumes = with_options(F.conv3d, None, (2, 1, 1), (1, 0, 1), 1, 19)
    weight = randn(19 * width, width, 3, 2, 3, seed=1)
    cases.append((of_volumes, randn(2, 19 * width, 5, 4, 6), weight))
    assert_differentiates(cases)


def test_convolutions_whose_taps_share_their_packing():
    chance, cases = random.Random(0), []
    for _ in range(12):
        inputs, outputs = chance.choice([16, 21, 150]), chance.choice([1, 9, 140])
        kernel, dilation, padding = (
            [chance.choice(c) for _ in "yx"] for c in ([1, 2, 3], [1, 1, 3], [0, 1, 5])
        )
        image = randn(
            chance.choice([1, 3]), inputs, chance.randrange(7, 12), chance.randrange(12, 30)
        )
        weight = randn(outputs, inputs, *kernel, seed=1) / 32
        cases.append((with_options(F.conv2d, None, 1, padding, dilation), image, weight))
    for kernel, padding in [((3, 3, 3), 1), ((2, 1, 3), 0), ((1, 3, 3), (0, 1, 1)), ((1, 1, 1), 1)]:
        volume, weight = randn(2, 35, 4, 12, 13), randn(33, 35, *kernel, seed=1) / 32
        cases.append((with_options(F.conv3d, padding=padding), volume, weight))
    assert_differentiates(cases)


def test_convolutions_whose_samples_are_summed_in_parts():
    convolve = with_options(F.conv2d, padding=1)
    weight = randn(5, 17, 3, 3, seed=1) / 32
    strided = with_options(F.conv2d, stride=2)
    images = randn(5, 17, 41, 43) / 8, randn(3, 17, 81, 75) / 8
    assert_differentiates([(convolve, images[0], weight), (strided, images[1], weight)])


def test_convolutions_in_winograds_way():
    chance, cases = random.Random(0), []
    for inputs, outputs in [(29, 35), (64, 64), (150, 37), (33, 141), (530, 200)] * 2:
        transposed, padding = chance.random() < 0.3, [chance.randrange(4) for _ in "yx"]
        function = F.conv_transpose2d if transposed else F.conv2d
        image = randn(chance.choice([2, 3]), inputs, *(chance.randrange(13, 22) for _ in "yx"))
        weight = randn(outputs, inputs, 3, 3, seed=1) / 32
        weight = weight.transpose(0, 1) if transposed else weight
        cases.append((with_options(function, padding=padding), image, weight))
    assert_differentiates(cases)


@pytest.mark.parametrize("number", [float("inf"), float("nan"), 3e38])
@pytest.mark.parametrize("place", ["image", "weight", "grad"])
def test_a_convolution_neither_loses_nor_makes_an_infinity(place, number):
    given = {
        "image": randn(2, 40, 14, 14) / 64,
        "weight": randn(48, 40, 3, 3, seed=1) / 64,
        "grad": randn(2, 48, 12, 12, seed=2) / 64,
    }
    given[place][1, 5, 1, 1:3] = torch.tensor([number, number if number == 3e38 else 0])

    def differentiate(image, weight, grad):
        output = F.conv2d(image.requires_grad_(), weight.requires_grad_())
        # The image's gradient may or may not multiply such a weight by its padding.
        leaves = [weight] if place == "weight" else [image, weight]
        return output, *torch.autograd.grad(output, leaves, grad)

    wanted = differentiate(*(x.double() for x in given.values()))
    found = differentiate(*(x.to("xla") for x in given.values()))
    for ours, exact in zip(found, wanted, strict=True):
        near = 2e-6 * exact.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(ours.cpu(), exact.float(), rtol=0, atol=near, equal_nan=True)


def test_attention():
    chance, cases = random.Random(0), []
    for _ in range(16):
        queries, keys = (chance.choice([1, 5, 48, 131, 260]) for _ in "qk")
        width, kind = chance.choice([3, 16, 40]), chance.choice(["causal", "mask", "rows", None])
        mask = {"mask": randn(queries, keys) > -0.5, "rows": randn(2, 1, 1, keys)}.get(kind)

        def attend(q, k, v, mask=mask, kind=kind):
            given = None if mask is None else mask.to(q.device)
            return F.scaled_dot_product_attention(q, k, v, given, is_causal=kind == "causal")

        inputs = [
            randn(2, length, 3, width, seed=i).transpose(1, 2)
            for i, length in enumerate([queries, keys, keys])
        ]
        cases.append(
            (attend, *(inputs if chance.random() < 0.5 else map(torch.Tensor.contiguous, inputs)))
        )
    assert_differentiates(cases)


def test_rows():
    cases = []
    for shape in [(3, 9), (2, 5, 16), (300, 37), (2, 1030)]:
        x, row = 3 * randn(*shape) + 5, shape[-1:]
        cases.append(
            (
                lambda x, w, b, row=row: F.layer_norm(x, row, w, b),
                x,
                randn(*row),
                randn(*row, seed=1),
            )
        )
        cases.append((with_options(F.layer_norm, shape[-2:]), x))
        cases += [(with_options(function, -1), x) for function in (F.softmax, F.log_softmax)]
    assert_differentiates(cases)


def rms_norm_cases():
    chance = random.Random(0)
    for seed in range(12):
        rank, epsilon = chance.choice([1, 1, 2]), chance.choice([None, 0.3])
        row = [chance.choice([1, 3, 8, 37, 130]) for _ in range(rank)]
        x = randn(*chance.choice([(), (0,), (3,), (2, 5), (140,)]), *row, seed=seed) + 1
        x = x.mT.contiguous().mT if x.dim() > 1 and seed % 3 == 0 else x
        weight = [randn(*row, seed=1)] * (seed % 4 != 0)
        yield (lambda x, *w, row=row, eps=epsilon: F.rms_norm(x, row, *w, eps=eps)), x, *weight


def test_rms_norm():
    assert_differentiates([*rms_norm_cases(), (with_options(F.rms_norm, [0]), randn(3, 0))])
    assert_differentiates_in(torch.bfloat16, list(rms_norm_cases()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_rms_norm_has_eagers_default_epsilon(dtype):
    x = (randn(3, 20) * (1e-8 if dtype == torch.float64 else 3e-4)).to(dtype)
    assert_as_eager(lambda device: F.rms_norm(x.to(device), [20]), 2e-3)


def test_layer_norm_of_a_row_that_starts_with_an_outlier():
    x = randn(4, 4096) / 100
    x[:, 0] = 1000
    truth = F.layer_norm(x.double(), (4096,))
    assert (F.layer_norm(x.to("xla"), (4096,)).cpu() / truth - 1).abs().max() < 2e-6


def test_rows_with_infinities_and_nan():
    x = randn(5, 21)
    x[0, 3], x[1, 20], x[2], x[3, :20] = torch.nan, torch.inf, -torch.inf, -torch.inf
    x[4, 0] = 200
    functions = F.softmax, F.log_softmax, torch._safe_softmax
    assert_as_eager(lambda device: [function(x.to(device), -1) for function in functions])


def linear_cases():
    for shape in [(9,), (5, 9), (2, 3, 9), (2, 1, 3, 9)]:
        yield F.linear, randn(*shape), randn(7, 9, seed=1), randn(7)
        yield F.linear, randn(*reversed(shape)).permute(*reversed(range(len(shape)))), randn(9, 6).T


def test_linear():
    assert_differentiates(list(linear_cases()))


def test_a_large_linear_in_bfloat16():
    inputs = randn(3, 70, 200) / 16, randn(130, 200, seed=1), randn(130)
    narrow = [x.bfloat16() for x in inputs]
    assert_differentiates([(F.linear, *narrow), (F.linear, *narrow[:2])], 1e-2)


def test_large_products_and_convolutions_in_bfloat16():
    chance, cases = random.Random(0), []

    def matrix(*shape):
        seed = len(cases) + shape[-1]
        x = (
            randn(*shape, seed=seed)
            if chance.random() < 0.5
            else randn(*shape[:-2], *shape[:-3:-1]).mT
        )
        return (x / 12).bfloat16()

    for _ in range(3):
        rows, depth, columns = (chance.randrange(165, 200) for _ in range(3))
        cases.append((torch.mm, matrix(rows, depth), matrix(depth, columns)))
        cases.append((torch.bmm, matrix(2, rows, depth), matrix(2, depth, columns)))
        for bias in (matrix(1, columns)[0], matrix(rows, 1)):
            cases.append((torch.addmm, bias, matrix(rows, depth), matrix(depth, columns)))
    image = randn(2, 5, 9, 7).bfloat16()
    cases.append((with_options(F.conv2d, padding=1), image, matrix(6, 5, 3, 3), matrix(1, 6)[0]))
    cases.append((with_options(F.conv_transpose2d, stride=2), image, matrix(5, 3, 2, 3)))
    cases.append((F.conv1d, image[0], matrix(4, 9, 3)))
    assert_differentiates(cases, 2e-2)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("convolve", "sides", "window", "options"),
    [
        (F.conv1d, (3,), 3, {"stride": 4}),
        (F.conv2d, (4, 1), 3, {"stride": 2}),
        (F.conv2d, (3, 2), 2, {"stride": 3}),
        (F.conv2d, (14, 56), 3, {"dilation": 2}),
        (F.conv_transpose2d, (4, 70), 3, {"dilation": 2}),
        (F.conv3d, (5, 1, 4), 3, {"stride": 2}),
        (F.conv3d, (1, 4, 8), 3, {}),
        (F.conv_transpose3d, (8, 1, 1), 3, {"stride": 2}),
    ],
)
def test_dilated_and_tiny_convolutions_in_bfloat16(convolve, sides, window, options, groups):
    image, weight = randn(2, 40, *sides), randn(40, 40 // groups, *[window] * len(sides), seed=1)
    convolve = with_options(convolve, padding=1, groups=groups, **options)
    assert_differentiates_in(torch.bfloat16, [(convolve, image / 8, weight / 8)])


def test_strided_pointwise_convolutions_of_few_channels_in_bfloat16():
    shapes = ((5, 8, 70, 70), 8), ((5, 3, 28, 4), 2), ((1, 1, 2, 28), 16)
    convolve = with_options(F.conv2d, stride=2)
    cases = [(convolve, randn(*image) / 64, randn(out, image[1], 1, 1)) for image, out in shapes]
    assert_differentiates_in(torch.bfloat16, cases)


def laid_out(chance, x):
    return x if chance.random() < 0.5 else x.mT.contiguous().mT


def whole_numbers(*shape, seed=0):
    """Their products' sums are exact in float32, whatever the order."""
    return (2 * randn(*shape, seed=seed)).round()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(9, 3, 64), (32, 48, 16), (2, 70, 128), (100, 300, 33)])
def test_products_of_expanded_matrices(sizes, dtype):
    rows, depth, columns = sizes

    def products(device, dtype):
        def expanded(*dims):
            shapes = itertools.product(*((1, size) for size in dims))
            return [whole_numbers(*held, seed=3).to(device, dtype).expand(dims) for held in shapes]

        return torch.stack([a @ b for a in expanded(rows, depth) for b in expanded(depth, columns)])

    assert torch.equal(products("xla", dtype).cpu(), products("cpu", torch.float32).to(dtype))


def test_products_in_bfloat16_round_exact_sums_once():
    chance, cases = random.Random(0), []
    for seed in range(24):
        rows, columns = (chance.choice([9, 32, 45, 130, 700]) for _ in "rc")
        depth = chance.choice([1, 2, 31, 64, 515, 1100])
        batch = chance.choice([(), (), (3,)]) if rows * columns < 20_000 else ()
        left = laid_out(chance, whole_numbers(*batch, rows, depth, seed=seed))
        right = laid_out(chance, whole_numbers(*batch, depth, columns, seed=seed + 1) * 1.001)
        cases.append((left, right, None if batch or seed % 2 else whole_numbers(columns)))

    def product(left, right, bias):
        return left @ right if bias is None else torch.addmm(bias.to(left), left, right)

    for left, right, bias in cases:
        found = product(left.to("xla", torch.bfloat16), right.to("xla").bfloat16(), bias)
        assert torch.equal(found.cpu(), product(left, right.bfloat16().float(), bias).bfloat16())


def assert_exact_in(dtype, function, *inputs):
    """The inputs are whole numbers, so each result and gradient is an exact sum, rounded once."""

    def program(device, dtype):
        leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
        output = function(*(x.to(dtype) for x in leaves))
        slope = whole_numbers(*output.shape, seed=9).to(output)
        return output, *torch.autograd.grad(output, leaves, slope)

    wanted = program("cpu", torch.float32)
    for ours, exact in zip(program("xla", dtype), wanted, strict=True):
        assert torch.equal(ours.cpu().to(dtype), exact.to(dtype))


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_in_bfloat16_round_exact_sums_once(seed):
    chance, rank = random.Random(seed), 1 + seed % 3
    inputs, outputs = (chance.choice([3, 6, 34, 150, 300][: 6 - rank]) for _ in "io")
    kernel, stride, dilation, padding = (
        [chance.choice(c) for _ in range(rank)] for c in ([1, 2, 3], [1, 1, 2], [1, 1, 2], [0, 1])
    )
    transposed = seed % 4 == 3
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    space = [chance.randrange(6, 14) for _ in kernel]
    sides = (inputs, outputs) if transposed else (outputs, inputs)
    assert_exact_in(
        torch.bfloat16,
        with_options(function, stride=stride, padding=padding, dilation=dilation),
        whole_numbers(chance.choice([1, 2, 5]), inputs, *space),
        whole_numbers(*sides, *kernel, seed=1),
        whole_numbers(outputs) * ADDS_BIAS_BEFORE_ROUNDING,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("divided", ["rows", "depth", "columns"])
def test_grouped_products(dtype, divided):
    chance = random.Random(divided)
    for _ in range(2):
        rows, depth, columns = (chance.choice([8, 24, 136]) for _ in range(3))
        total = {"rows": rows, "depth": depth, "columns": columns}[divided]
        ends = [*sorted(chance.choice([0, 1, 3, total // 2]) for _ in range(3)), total]
        left = whole_numbers(*[4] * (divided == "columns"), rows, depth)
        right = whole_numbers(*[4] * (divided == "rows"), depth, columns, seed=1)

        def multiply(a, b, ends=ends):
            if a.is_xla:
                return torch._grouped_mm(a, b, torch.tensor(ends).int().to("xla"))
            parts = [slice(*each) for each in itertools.pairwise([0, *ends])]
            if divided == "depth":
                return torch.stack([a[:, part] @ b[part] for part in parts])
            if divided == "rows":
                return torch.cat([a[part] @ each for part, each in zip(parts, b, strict=True)])
            return torch.cat([each @ b[:, part] for part, each in zip(parts, a, strict=True)], 1)

        assert_exact_in(dtype, multiply, laid_out(chance, left), laid_out(chance, right))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("ends", [[0, 1, 1, 2, 3, 8, 8], [0, 0, 53, 53, 53, 55, 56]])
def test_grouped_products_of_a_few_tokens(dtype, ends):
    def multiply(a, b):
        if a.is_xla:
            return torch._grouped_mm(a, b, torch.tensor(ends).int().to("xla"))
        return torch.cat(
            [part @ each for part, each in zip(a.tensor_split(ends[:-1]), b, strict=True)]
        )

    for right in (whole_numbers(7, 72, 16, seed=1), whole_numbers(7, 40, 72, seed=1).mT):
        assert_exact_in(dtype, multiply, whole_numbers(ends[-1], 72), right)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_max_pooling(dtype):
    chance = random.Random(0)
    for seed in range(8):
        window = [chance.choice([1, 2, 3, 5]) for _ in "yx"]
        options = {"stride": chance.choice([None, 1, 2, (3, 1)]), "ceil_mode": seed % 2 == 0}
        options["padding"] = [chance.randint(0, side // 2) for side in window]
        image = whole_numbers(
            2, chance.choice([3, 8, 19, 45]), 9, chance.randrange(5, 12), seed=seed
        )
        pool = with_options(F.max_pool2d, window, **options)
        assert_exact_in(dtype, pool, laid_out(chance, image))
        image[0, 1], image[1, 2, 2:4, 3], image[1, 0, 4] = -torch.inf, torch.nan, torch.inf
        pool = with_options(F.max_pool2d_with_indices, window, **options)
        assert_close(pool(image.to("xla", dtype)), pool(image.to(dtype)), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spoiler", [1, torch.inf, torch.nan])
def test_products_with_rows_or_terms_of_zeros_lose_no_nan(dtype, spoiler):
    chance = random.Random(0)
    for _ in range(6):
        rows, depth, columns = (chance.randrange(140, 600) for _ in range(3))
        left, right = whole_numbers(rows, depth), whole_numbers(depth, columns, seed=1)
        row, term = chance.randrange(rows - 40), chance.randrange(depth - 40)
        left[row : row + 40], left[:, term : term + 40] = 0, -0.0
        # Neither of these is at an end of its row or its column.
        left[row + 30, term + 30] = 3
        right[term + 10, chance.randrange(columns)] = spoiler
        operands = (laid_out(chance, x).to("xla", dtype) for x in (left, right))
        torch.testing.assert_close(
            torch.mm(*operands).cpu(), (left @ right).to(dtype), rtol=0, atol=0, equal_nan=True
        )


def test_products_of_a_few_vectors_with_a_matrix_in_bfloat16():
    chance, cases = random.Random(0), []
    for _ in range(12):
        rows, depth, columns = (
            chance.randint(1, 8),
            chance.choice([1, 35, 64, 301]),
            chance.choice([130, 4099]),
        )
        left = chance.choice([randn(rows, depth), randn(depth, rows).T]) / 16
        right = chance.choice([randn(depth, columns, seed=1), randn(columns, depth, seed=1).T]) / 16
        narrow = [x.bfloat16() for x in (randn(columns), left, right)]
        cases.append(chance.choice([(torch.addmm, *narrow), (F.linear, narrow[1], narrow[2].T)]))
    assert_differentiates(cases, 2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_linear_layers_on_a_few_rows(dtype):
    chance, cases = random.Random(0), []
    for rows in [1, 2, 3, 5, 7, 9, 14, 19, 24, 25]:
        depth, columns = chance.choice([70, 256, 301]), chance.choice([24, 61, 130])
        weight = chance.choice([randn(columns, depth, seed=1), randn(depth, columns, seed=1).T])
        cases.append((F.linear, randn(rows, depth), weight / 16, randn(columns)))
        cases.append((lambda x, weight: x @ weight.T, randn(rows, depth), weight / 16))
    assert_differentiates_in(dtype, cases)


def test_every_half_is_read_as_itself():
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    weight = F.pad(halves[:, None], (64, 0))
    assert_close(F.linear(torch.ones(65).half().to("xla"), weight.to("xla")), halves, 0)


def test_cross_entropy():
    chance, cases = random.Random(0), []
    for reduction in ["mean", "sum", "none"] * 2:
        rows, classes = chance.choice([1, 7, 300]), chance.choice([8, 37, 1030])
        labels = torch.tensor(
            [0, *(chance.choice([-100, chance.randrange(classes)]) for _ in range(rows - 1))]
        )
        weights = chance.choice([None, randn(classes).abs()])

        def loss(x, labels=labels, weights=weights, reduction=reduction):
            given = None if weights is None else weights.to(x.device)
            return F.cross_entropy(x, labels.to(x.device), given, reduction=reduction)

        cases.append((loss, 3 * randn(rows, classes)))
    assert_differentiates(cases)


def test_uniform_numbers_are_splitmix64s():
    def number(place, low=(1 << 64) - 1):
        state = (7 + (place + 1) * 0x9E3779B97F4A7C15) & low
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & low
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & low
        return (state >> 40) / 2**24

    torch_xla.manual_seed(7)
    drawn = [torch.rand(shape, device="xla").flatten() for shape in [(5,), (3, 47_001), (1031,)]]
    found = torch.cat(drawn).tolist()
    assert found == [*map(number, range(len(found)))]


def test_sums():
    cases = [(torch.sum, randn(50_001)), (with_options(torch.mean, 1), randn(3, 131, 70) + 9)]
    for dims in [0, 3, (0, 1), (1, 2), (2, 3), (0, 2), (0, 2, 3), (0, 1, 3)]:
        cases.append((with_options(torch.sum, dims), randn(35, 2, 33, 37) / 8))
    assert_differentiates(cases)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_upsampling_that_repeats(mode):
    cases = [((2, 3, 5), 8), ((2, 3, 5, 4), 2), ((1, 2, 3, 2, 4), (1, 4, 2)), ((2, 3, 5, 4), 2.1)]
    assert_differentiates(
        [
            (with_options(F.interpolate, None, factor, mode), randn(*shape))
            for shape, factor in cases
        ]
    )


def test_nearest_neighbours_follow_a_scale_that_leaves_the_size_whole():
    for shape, scale in itertools.product([(2, 3, 5), (2, 9, 5), (1, 2, 3, 4, 5)], [1.15, 2.15]):
        resize, x = with_options(F.interpolate, None, scale), randn(*shape)
        assert torch.equal(resize(x.to("xla")).cpu(), resize(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_upsampling_that_interpolates(dtype):
    chance, cases = random.Random(0), []
    for seed, mode in enumerate(["bilinear", "bilinear", "bicubic", "linear", "nearest"] * 3):
        space = [chance.randrange(1, 12) for _ in range(1 if mode == "linear" else 2)]
        image = randn(2, (3, 8, 21)[seed // 5], *space, seed=seed)
        size = [chance.randrange(2, 14) for _ in space]
        options = {} if mode == "nearest" else {"align_corners": chance.random() < 0.5}
        options["antialias"] = mode.startswith("bi") and chance.random() < 0.4
        op = with_options(F.interpolate, size, None, mode, **options)
        cases.append((op, image if mode == "linear" else laid_out(chance, image)))
    assert_differentiates_in(dtype, cases)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_of_many_channels(mode, dtype):
    chance = random.Random(0)
    for seed, space in enumerate([(7,), (6, 9), (8, 5), (6, 6)]):
        pad = with_options(F.pad, [chance.randrange(-1, 4) for _ in space * 2], mode)
        image = whole_numbers(2, chance.choice([8, 19, 45]), *space, seed=seed)
        assert_exact_in(dtype, pad, laid_out(chance, image) if len(space) == 2 else image)
    odd = torch.tensor([1e-39, -0.0, torch.inf, 1, -1e-39, 2], dtype=dtype).repeat(1, 9, 6, 1)
    found, wanted = (pad(odd.to(device)).cpu().contiguous() for device in ("xla", "cpu"))
    assert torch.equal(found.view(torch.int16), wanted.view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_average_pooling_of_many_channels(dtype):
    chance, cases = random.Random(0), []
    windows = [(2,), ((3, 2),), ((1, 4), (1, 4)), (2, 2, 0, True, False), (6,), (2, 1), (2, 2, 1)]
    for seed, options in enumerate([*windows, (2, 2, 0, False, True, 3)]):
        image = randn(2, chance.choice([8, 19]), 6, 8, seed=seed)
        cases.append((with_options(F.avg_pool2d, *options), laid_out(chance, image)))
    assert_differentiates_in(dtype, cases)


def test_group_norm():
    image = 3 * randn(2, 12, 5, 7) + 5
    cases = [(with_options(F.group_norm, 3), x) for x in (image, randn(4, 6, 9), randn(3, 24))]
    for x in (image, image.contiguous(memory_format=torch.channels_last)):
        cases.append((lambda x, w, b: F.group_norm(x, 4, w, b), x, randn(12), randn(12, seed=1)))
    assert_differentiates(cases)


def test_instance_norm():
    def normalise(x, weight=None, bias=None):
        return F.instance_norm(x, weight=weight, bias=bias)

    def with_running_statistics(x):
        running = [x.new_ones(x.size(1)), x.new_ones(x.size(1))]
        return torch.cat([F.instance_norm(x, *running).flatten(), *running])

    volume, image = 3 * randn(2, 9, 3, 4, 5) + 5, randn(3, 12, 5, 7).mT
    cases = [(normalise, volume, randn(9), randn(9, seed=1)), (normalise, image)]
    assert_differentiates([*cases, (with_running_statistics, image)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["batch", "frozen batch", "group"])
def test_norms_of_channels(name, dtype):
    def normalise(x, weight, bias):
        x = x.to(dtype) if x.is_xla else x
        if name == "group":
            return F.group_norm(x, 3, weight, bias).to(dtype).float()
        running = torch.full_like(weight, 4), torch.full_like(weight, 7)
        y = F.batch_norm(x, *(each.detach() for each in running), weight, bias, name == "batch")
        return torch.cat([y.flatten().to(dtype).float(), *running])

    chance, cases = random.Random(0), []
    for rank in [2, 3, 4, 5] * (3 if dtype == torch.float32 else 1):
        channels = chance.choice([3, 9, 24, 45])
        space = [chance.randrange(2, {3: 300, 4: 20, 5: 7}[rank]) for _ in range(rank - 2)]
        x = 3 * randn(chance.randrange(2, 4) if space else 131, channels, *space) + 5
        if chance.random() < 0.5:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        cases.append((normalise, x.to(dtype).float(), randn(channels), randn(channels, seed=1)))
    assert_differentiates(cases, 2e-4 if dtype == torch.float32 else 1e-2)


def test_a_channel_with_infinity_or_nan_spoils_no_other():
    x = randn(2, 11, 150)
    x[0, 1, 0], x[1, 4, 149], x[1, 10, 7] = torch.inf, -torch.inf, torch.nan
    assert_as_eager(lambda device: F.batch_norm(x.to(device), None, None, training=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sorts_are_stable_and_top_k_is_their_start(dtype):
    chance, got, want = random.Random(0), [], []
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0])
    for seed in range(16):
        length, largest = chance.choice([1, 5, 32, 33, 100, 1001]), chance.random() < 0.5
        x = randn(3, length, 2, seed=seed).round(decimals=chance.choice([0, 4]))
        x = x.sort(1).values if seed % 4 == 0 else x
        x[0, chance.choices(range(length), k=5), 0] = special
        count = min(length, chance.choice([1, 2, 17, 70, length]))
        got.append(tuple(x.to("xla", dtype).topk(count, 1, largest)))
        ordered = x.to(dtype).sort(dim=1, descending=largest, stable=True)
        got.append(tuple(x.to("xla", dtype).sort(dim=1, descending=largest, stable=True)))
        want += tuple(each[:, :count] for each in ordered), tuple(ordered)
    torch_xla.sync()
    assert_close(got, want, 0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float64, torch.float16])
def test_running_extremes_and_top_k_of_other_dtypes(dtype):
    def program(device):
        chance, results = random.Random(0), []
        for seed in range(8):
            shape, dim = [chance.choice([1, 2, 37]) for _ in range(3)], chance.randrange(-3, 3)
            x = (9 * randn(*shape, seed=seed)).round().to(device, dtype).transpose(0, seed % 3)
            top = x.topk(chance.randint(0, x.size(dim)), dim, largest=seed % 2 == 0)
            results += *x.cummax(dim), *x.cummin(dim), top.values, x.gather(dim, top.indices)
        torch_xla.sync()
        return results

    assert_as_eager(program, 0)


def test_pooling_of_volumes_in_bfloat16():
    """Eager has no such kernel, and its autocast widens the input where a GPU's does not."""
    cases = [(with_options(F.avg_pool3d, 2), randn(2, 3, 4, 5, 6))]
    assert_differentiates_in(torch.bfloat16, cases)


def recurrent_case(kind, steps, batch, width, scale=1, **options):
    torch.manual_seed(0)
    layer = kind(5, width, **options)
    names = [name for name, _ in layer.named_parameters()]
    count = 2 if kind is torch.nn.LSTM else 1
    depth = layer.num_layers * (1 + layer.bidirectional)

    def run(x, *rest):
        parameters = dict(zip(names, rest[count:], strict=True))
        states = rest[:count] if count == 2 else rest[0]
        output, last = torch.func.functional_call(layer, parameters, (x, states))
        return torch.cat([each.flatten() for each in (output, *last)])

    x = scale * randn(*((batch, steps) if layer.batch_first else (steps, batch)), 5)
    states = [randn(depth, batch, width, seed=i) for i in range(count)]
    return run, x, *states, *(each.detach() for each in layer.parameters())


RECURRENT_KINDS = [
    torch.nn.LSTM,
    torch.nn.GRU,
    torch.nn.RNN,
    functools.partial(torch.nn.RNN, nonlinearity="relu"),
]


@pytest.mark.parametrize("kind", RECURRENT_KINDS)
def test_recurrent_layers(kind):
    assert_differentiates(
        [
            recurrent_case(kind, 1, 1, 3, bias=False),
            recurrent_case(kind, 3, 2, 21, num_layers=2, bidirectional=True, batch_first=True),
            recurrent_case(kind, 4, 37, 130),
            recurrent_case(kind, 9, 13, 270),
            recurrent_case(kind, 2, 3, 16, scale=1000),
        ]
    )


@pytest.mark.parametrize("kind", RECURRENT_KINDS)
def test_a_recurrent_layer_under_autocast_is_not_unrolled(kind):
    def ops_for(steps):
        function, *inputs = recurrent_case(kind, steps, 12, 20)
        on_device = [x.to("xla") for x in inputs]
        with torch_xla.explain(quiet=True) as report, torch.autocast("xla", torch.bfloat16):
            assert_close(function(*on_device).float(), function(*inputs), 3e-2)
        return sum(cut.ops for cut in report.cuts)

    assert ops_for(40) == ops_for(9)


@pytest.mark.parametrize("name", ["linear", "rms_norm", "LSTM", "GRU", "RNN"])
def test_second_forward_and_batched_gradients(name):
    function, *inputs = {
        "linear": list(linear_cases())[4],
        "rms_norm": (lambda x, w: F.rms_norm(x, [9], w), randn(2, 3, 9), randn(9, seed=1)),
    }.get(name) or recurrent_case(getattr(torch.nn, name), 2, 2, 3)

    def program(device):
        leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
        output = function(*leaves)
        slopes = randn(2, *output.shape).to(device)
        batched = torch.autograd.grad(output, leaves, slopes, True, is_grads_batched=True)
        first = torch.autograd.grad(output.square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), leaves)
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(leaves[0], leaves[0] + 1), *leaves[1:])
            tangent = forward_ad.unpack_dual(dual).tangent
        with torch.inference_mode():
            inferred = function(*(x.to(device, copy=True) for x in inputs))
        torch_xla.sync()
        return batched, second, tangent, inferred

    # oneDNN's LSTM has no forward-mode gradient.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_as_eager(program, 2e-4)


def test_pooling():
    image, volume = randn(2, 3, 11, 8), randn(3, 5, 7, 6)
    # Ties and NaN decide which cell gets the gradient.
    image[0, 0], image[1, 1, 2:4, 3] = 1, torch.nan
    cases = [
        (with_options(F.max_pool2d, 3, 2, 1), image),
        (with_options(F.max_pool2d, (3, 2), None, 1, (2, 1), True), image),
        (with_options(F.max_pool3d, 2, 2, 1, ceil_mode=True), volume),
        (with_options(F.avg_pool2d, 3, 2, 1, True), image),
        (with_options(F.avg_pool2d, 3, 2, 1, True, False), image),
        (with_options(F.avg_pool3d, 3, 1, 1, divisor_override=2), volume),
        (with_options(F.adaptive_avg_pool2d, (4, 9)), image),
        (with_options(F.adaptive_max_pool2d, (4, 3)), image),
        (with_options(F.adaptive_avg_pool3d, (2, 3, 3)), volume),
        (with_options(F.adaptive_max_pool3d, (2, 3, 4)), volume),
    ]
    assert_differentiates(cases)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1, "maximize": True}),
        (torch.optim.AdamW, {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ],
)
def test_the_first_step_needs_no_program_of_its_own(optimizer, options):
    def train(device):
        model = mlp().to(device)
        steps, counts = optimizer(model.parameters(), 0.01, **options), []
        for step in range(3):
            steps.zero_grad()
            loss_of(model, step).backward()
            steps.step()
            torch_xla.sync()
            counts.append(compiles())
        assert counts[0] == counts[-1]
        return model.state_dict(), steps.state_dict()["state"]

    assert_as_eager(train)


def test_fused_adam_with_parameters_that_have_taken_different_numbers_of_steps():
    def train(device):
        weights = [randn(3 + i, seed=i).to(device).requires_grad_() for i in range(35)]
        optimizer = torch.optim.AdamW(weights, 0.1, fused=True)
        for step in range(3):
            for i, weight in enumerate(weights):
                weight.grad = randn(3 + i, seed=step).to(device) if i % 3 <= step else None
            optimizer.step()
            torch_xla.sync()
        return weights

    assert_as_eager(train)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_over_many_tiles_with_any_layout_and_mask(dtype):
    draw = random.Random(0)

    def case(kind):
        rows, keys = draw.choice([1, 3, 64, 65, 150]), draw.choice([2, 64, 100, 193])
        width, value_width = draw.choice([5, 16, 67]), draw.choice([7, 32])
        scores = 2, 4, rows, keys
        mask = randn(*(draw.choice([1, size]) for size in scores[:3]), keys, seed=rows)
        if kind == "holes":
            # Whole tiles that are hidden or open, beside some that are neither.
            mask[..., :64], mask[..., 64:128], mask[..., 150:] = 0, -torch.inf, -torch.inf
        if kind == "rows of the least number":
            mask[..., 0, :] = torch.finfo(dtype).min
        are_inner = [draw.random() < 0.5 for _ in "qkv"]

        def attend(q, k, v, given):
            q, k, v = (
                x.transpose(1, 2) if inner else x
                for x, inner in zip((q, k, v), are_inner, strict=True)
            )
            return F.scaled_dot_product_attention(
                q, k, v, given, 0, kind == "causal", scale=0.3, enable_gqa=True
            )

        sizes = (4, rows, width), (2, keys, width), (2, keys, value_width)
        inputs = [randn(2, *each, seed=i) for i, each in enumerate(sizes)]
        arranged = (
            x.transpose(1, 2).contiguous() if inner else x
            for x, inner in zip(inputs, are_inner, strict=True)
        )
        return (
            (with_options(attend, None), *arranged)
            if kind == "causal"
            else (attend, *arranged, mask)
        )

    kinds = ["causal", "bias", "holes", "rows of the least number"]
    assert_differentiates_in(dtype, map(case, kinds * 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_to_views_of_one_projection(dtype):
    draw = random.Random(0)

    def case(view):
        length, heads, width = draw.choice([1, 3, 70, 140]), draw.randint(1, 3), draw.randint(1, 40)
        is_causal = draw.random() < 0.5

        def attend(x):
            parts = view(x.view(2, length, 3, heads, width))
            return F.scaled_dot_product_attention(*parts, is_causal=is_causal)

        return attend, randn(2, length, 3 * heads * width)

    views = [
        lambda x: x.permute(2, 0, 3, 1, 4),
        lambda x: x.flatten(2).unflatten(2, (x.size(3), -1)).transpose(1, 2).chunk(3, -1),
        lambda x: x.permute(2, 0, 3, 1, 4).flip(3),
        lambda x: x.permute(2, 0, 4, 1, 3),
        lambda x: x[:1, :, :, :1].expand_as(x).permute(2, 0, 3, 1, 4),
    ]
    assert_differentiates_in(dtype, map(case, views * 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_shared_heads_and_masks_that_hide_whole_blocks(dtype):
    draw = random.Random(0)

    def case(kind):
        key_heads, sharing = draw.randint(1, 3), draw.randint(1, 3)
        rows, keys, width = draw.randint(50, 230), draw.randint(50, 230), draw.randint(1, 20)
        rows = keys if kind == "window" else rows
        places = torch.arange(rows)[:, None] - torch.arange(keys)
        mask = {
            "window": (places >= 0) & (places < draw.randint(1, 40)),
            "padding": (torch.arange(keys) - torch.tensor([[7], [30]])).abs()[:, None, None] < 9,
            "nothing seen": (places > 60) & (places < 70),
        }.get(kind)

        def attend(*inputs):
            q, k, v = (x.transpose(1, 2) if kind != "padding" else x for x in inputs)
            given = None if mask is None else mask.to(q.device)
            return F.scaled_dot_product_attention(q, k, v, given, 0, mask is None, enable_gqa=True)

        sizes = (rows, key_heads * sharing), (keys, key_heads), (keys, key_heads)
        shapes = (each[::-1] if kind == "padding" else each for each in sizes)
        return attend, *(randn(2, *each, width, seed=i) for i, each in enumerate(shapes))

    assert_differentiates_in(dtype, map(case, ["causal", "window", "padding", "nothing seen"] * 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_attention_of_one_query(dtype):
    chance, cases = random.Random(0), []
    for turn in range(12):
        keys, shared = chance.choice([1, 63, 200, 1100]), chance.choice([1, 3, 11])
        width, value_width = (chance.choice([5, 32, 72]) for _ in "kv")
        q = randn(2, 2 * shared, 1, width)
        k = randn(2, keys, 2, width, seed=1).transpose(1, 2)
        v = randn(2, 2, keys, value_width, seed=2)
        options = {"enable_gqa": True, "is_causal": turn == 0}
        mask = None
        if turn % 3 > 0:
            mask = whole_numbers(2, 1 if turn % 3 == 1 else 2 * shared, 1, keys)
            mask[0, 0, :, : keys // 2] = mask[0, -1, :, keys // 2 + 70 :] = mask[1, 0] = -torch.inf

        def attend(q, k, v, mask=mask, options=options):
            given = None if mask is None else mask.to(q)
            return F.scaled_dot_product_attention(q, k, v, given, **options)

        cases.append((attend, q, k, v))
    assert_differentiates_in(dtype, cases)


def test_one_query_gets_the_same_bits_whether_or_not_its_heads_are_seen_to_repeat():
    def attend(is_cut):
        q, k, v = (randn(2, *sizes, 40).to("xla") for sizes in [(6, 1), (2, 300), (2, 300)])
        k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        if is_cut:
            torch_xla.sync()
        return F.scaled_dot_product_attention(q, k, v).cpu()

    assert torch.equal(attend(False), attend(True))


@pytest.mark.parametrize("channels", [1, 2, 3, 7])
def test_losses_on_a_convolution_to_few_channels(channels):
    losses = [
        lambda y: (y * y.mean((2, 3), keepdim=True) + y.amax(1, keepdim=True)).log_softmax(1),
        lambda y: F.interpolate(y, scale_factor=2).cos() + y.sum(2)[:, :, :1, None],
        lambda y: F.interpolate(y, (25, 31), mode="bilinear"),
        lambda y: F.interpolate(y, (7, 9), mode="bilinear", antialias=True),
        lambda y: F.interpolate(y, (25, 11), mode="bicubic"),
        lambda y: F.max_pool2d(y, 3, 2, 1) + F.avg_pool2d(y, 3, 2, 1),
        lambda y: F.adaptive_avg_pool2d(y, 5) + F.adaptive_max_pool2d(y, 5),
    ]
    image, weight = randn(2, 4, 19, 37), randn(channels, 4, 1, 1, seed=1) / 4
    assert_differentiates(
        [(lambda x, w, loss=loss: loss(F.conv2d(x, w)), image, weight) for loss in losses]
    )
