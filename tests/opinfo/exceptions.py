"""Ops that cannot be compared with eager, and comparisons that are known to fail."""

_RANDOM = "Its result is random; tests/ops/test_random.py checks the distributions."
_UNDEFINED = "Its result's contents are undefined."

NOT_COMPARABLE = {
    **dict.fromkeys(
        """bernoulli cauchy exponential geometric log_normal multinomial normal normal.in_place
        normal.number_mean rand_like randint randint_like randn randn_like uniform
        nn.functional.alpha_dropout nn.functional.dropout nn.functional.dropout2d
        nn.functional.dropout3d nn.functional.feature_alpha_dropout.with_train nn.functional.rrelu
        nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d pca_lowrank
        svd_lowrank""".split(),  # noqa: SIM905
        _RANDOM,
    ),
    **dict.fromkeys(
        [
            "empty",
            "empty_like",
            "empty_permuted",
            "empty_strided",
            "new_empty",
            "new_empty_strided",
        ],
        _UNDEFINED,
    ),
}

# Their values are compared, but their results need not lie in memory as eager's do.
OTHER_STRIDES = {
    *(
        f"fft.{i}{kind}fft{dims}"
        for i in ("", "i")
        for kind in ("", "h", "r")
        for dims in ("", "2", "n")
    ),
    "complex",
    "linalg.lstsq",
    "linalg.lstsq.grad_oriented",
    "native_dropout_backward",
    "polar",
    "stft",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
}

_SPARSE = "xla tensors are dense; a sparse one raises NotImplementedError."

# PyTorch leaves open which of equal elements they name, so their indices are compared by the
# elements that they pick. Each has the position of its `dim`.
CHOOSE_AMONG_TIES = {"argsort": 1, "kthvalue": 2, "mode": 1, "sort": 1, "topk": 2}

# (op, checks) -> reason
KNOWN_FAILURES = {
    ("sparse.mm.reduce", "all"): _SPARSE,
    ("sparse.sampled_addmm", "all"): _SPARSE,
    ("to_sparse", "all"): _SPARSE,
    ("kthvalue", "errors"): "An `out` that overlaps the input is accepted.",
    ("addbmm", "in-place"): "Eager grows a tensor that is smaller than the product; this raises.",
    ("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu", "strided"): (
        "This private CPU kernel misreads a last dim with gaps. The device gives what it gives for "
        "contiguous inputs."
    ),
}


def known_failure(name, check):
    for (op, checks), reason in KNOWN_FAILURES.items():
        if op == name and (checks == "all" or check in checks.split()):
            return reason
    return None
