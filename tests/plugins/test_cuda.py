"""What a GPU is asked to do. `make check-gpu-programs` reads what its compiler makes of that."""

import functools
import re
import warnings

import pytest
import torch
import torch.nn.functional as F

import models
import torch_xla
import torch_xla.backends
import wrapper
from gpu_programs import steps
from ranks import in_process


def step_of(function, *args, devices=1):
    (text,) = steps.last_step(steps.recorded(function, *args, devices=devices))
    return text


def element_types(op, text):
    """Those of the operands and the result of each such op."""
    signatures = re.findall(rf'"stablehlo\.{op}".* : (\(.*)', text)
    return {" ".join(re.findall(r"<(?:\d+x)*(\w+)>", each)) for each in signatures}


def test_autocast_leaves_no_wide_factor():
    convolutions = step_of(steps.train, steps.convnet, torch.bfloat16)
    assert element_types("convolution", convolutions) == {"bf16 bf16 bf16"}
    attention = step_of(steps.train, functools.partial(steps.gpt, 1, dropout=0.1), torch.bfloat16)
    assert element_types("dot_general", attention) == {"bf16 bf16 f32", "bf16 bf16 bf16"}
    assert "1024x1024" not in attention


def _layers():
    def results(device, dtype):
        x, weight, bias, batch = leaves = [
            models.randn(*sizes, seed=i).to(device, dtype).requires_grad_()
            for i, sizes in enumerate([(3, 5, 8), (6, 8), (6,), (3, 6, 4)])
        ]
        output = (F.linear(x, weight, bias) + x @ weight.T) @ batch
        return output, torch.autograd.grad(output, leaves, torch.ones_like(output))

    models.assert_as_eager(functools.partial(results, dtype=torch.bfloat16), 4e-2)
    models.assert_as_eager(functools.partial(results, dtype=torch.float16), 5e-3)


def test_a_layers_products_give_16_bits(accelerator, tmp_path):
    in_process(_layers, LOCKSTEP_DUMP_DIR=tmp_path, **wrapper.posing_as("cuda", accelerator))
    text = "".join(path.read_text() for path in tmp_path.iterdir())
    assert element_types("dot_general", text) == {"bf16 bf16 bf16", "f16 f16 f16"}


def _wide_products():
    x, term = torch.ones(2, 16, 16, dtype=torch.bfloat16).to("xla")
    wide = x.float() @ x.float()
    kept = wide, wide.bfloat16(), torch.addmm(term, x, x)
    torch_xla.sync()
    return kept


def test_a_product_stays_wide_for_another_reader_or_a_matrix_that_is_added():
    text = step_of(_wide_products)
    assert text.count("stablehlo.dot_general") == 2
    assert element_types("dot_general", text) == {"bf16 bf16 f32"}


def _products():
    def run():
        x = torch.ones(4, 4, 4, 4).to("xla")
        kept = x @ x, F.conv2d(x, x), torch.linalg.qr(x[0, 0])
        torch_xla.sync()
        return kept

    run()
    torch.set_float32_matmul_precision("high")
    with torch.backends.cudnn.flags(allow_tf32=False):
        run()
    assert torch_xla.backends.get_mat_mul_precision() == "high"
    torch_xla.backends.set_mat_mul_precision(" Highest")
    run()
    torch_xla.backends.set_mat_mul_precision("default")
    run()


def test_float32_follows_the_switches():
    found = []
    for program in steps.recorded(_products).programs.values():
        asked = re.findall(
            r'stablehlo\.(dot_general|convolution)".*precision (\w+)>', program.stablehlo
        )
        found.append([precision for _, precision in asked[:2]])
        assert {precision for _, precision in asked[2:]} == {"HIGHEST"}
    full, fast = "HIGHEST", "DEFAULT"
    assert found == [[full, fast], [fast, full], [full, full], [fast, fast]]


def test_scalars_are_cast_once_for_each_dtype():
    shallow, deep = (step_of(steps.train, functools.partial(steps.gpt, n)) for n in (1, 3))
    assert shallow.count("bitcast_convert") == deep.count("bitcast_convert")


def test_a_recurrent_layer_is_as_long_for_any_sequence():
    problems = (functools.partial(steps.recurrent, torch.nn.LSTM, length) for length in (4, 400))
    short, long = (step_of(steps.train, problem) for problem in problems)
    assert short.count("\n") == long.count("\n")


def test_a_step_of_fsdp_is_one_program():
    text = step_of(
        steps.train, functools.partial(steps.gpt, 6), torch.bfloat16, steps.in_fsdp, devices=4
    )
    assert text.count("stablehlo.reduce_scatter") == 7
    assert text.count("__cudnn$fmhaSoftmaxBackward") == 6


def _attention_and_warnings():
    def attend(device):
        leaves = [
            models.randn(2, 2, 20, 8, seed=i).bfloat16().to(device).requires_grad_()
            for i in range(3)
        ]
        output = F.scaled_dot_product_attention(*leaves, is_causal=True)
        return output, torch.autograd.grad(output, leaves, torch.ones_like(output))

    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            models.assert_as_eager(attend, 4e-2)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("no_cudnn", "fmha"),
        ("wrong_cudnn_output", "results differ"),
        ("wrong_cudnn_gradient", "results differ"),
    ],
)
def test_a_cudnn_that_fails_its_trial_is_not_used(accelerator, fault, reason):
    variables = wrapper.posing_as("cuda", accelerator)
    (warning,) = in_process(_attention_and_warnings, WRAPPER_FAULT=fault, **variables)
    assert "cuDNN's attention is not used" in warning
    assert reason in warning


def test_causal_attention_through_a_mock_of_cudnn_is_eagers(accelerator):
    assert in_process(_attention_and_warnings, **wrapper.posing_as("cuda", accelerator)) == []


def _masked_attention(samples, heads, key_heads, length, mask_dims):
    noise = models.randn(*mask_dims, length, seed=3)

    def attend(device):
        leaves = [
            models.randn(samples, n, length, 8, seed=i).bfloat16().to(device).requires_grad_()
            for i, n in enumerate((heads, key_heads, key_heads))
        ]
        # As a library makes it, from padding and a pattern. Some rows are hidden throughout.
        ends = length - 7 * torch.arange(samples, device=device).view(-1, 1, 1, 1)
        rows = torch.arange(length, device=device).view(-1, 1)
        mask = (noise.to(device) > 0) & (rows < ends)
        output = F.scaled_dot_product_attention(*leaves, mask, enable_gqa=True)
        return output, torch.autograd.grad(output, leaves, leaves[0].detach())

    with warnings.catch_warnings(action="error", category=UserWarning):
        models.assert_as_eager(attend, 4e-2)


@pytest.mark.parametrize(
    "sizes",
    [(3, 4, 2, 40, (3, 1, 40)), (5, 2, 1, 1900, (1, 1, 1)), (4, 2, 2, 1500, (1, 2, 1500))],
    ids=["whole", "one at a time", "in pairs"],
)
def test_attention_through_a_mock_of_cudnn_is_eagers(accelerator, sizes):
    in_process(_masked_attention, *sizes, **wrapper.posing_as("cuda", accelerator))


def test_cudnn_takes_long_masks_a_sample_at_a_time():
    (program,) = steps.recorded(
        functools.partial(steps.attention, 4096, mask=(8, 1, 4096, 4096))
    ).programs.values()
    biases = re.findall(r"__cudnn\$fmha.*<(\d+)x1x4096x4096xbf16>", program.stablehlo)
    assert biases == ["1", "1"]
    assert "8x1x4096x4096xbf16" not in program.stablehlo


def _sorts():
    x = torch.tensor(
        [[2, torch.nan, -0.0, -torch.inf], [0, -torch.nan, 2, 1e-3], [-3, 0.0, -0.0, torch.inf]]
    )
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        models.assert_as_eager(
            lambda device, dtype=dtype: [
                x.to(device, dtype).sort(dim=dim, descending=down, stable=True)
                for dim in (0, 1)
                for down in (False, True)
            ],
            0,
        )


def test_sorts_by_integers_keep_the_order_and_the_ties(accelerator, tmp_path):
    in_process(_sorts, LOCKSTEP_DUMP_DIR=tmp_path, **wrapper.posing_as("cuda", accelerator))
    text = "".join(path.read_text() for path in tmp_path.iterdir())
    assert set(re.findall(r'"stablehlo.sort".*?tensor<(\w+)>', text)) == {"ui16", "ui32", "ui64"}
