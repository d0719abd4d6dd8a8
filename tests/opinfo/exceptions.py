"""Ops that cannot be compared with eager, and comparisons that are known to fail."""

_RANDOM = "Its result is random; tests/test_random.py checks the distributions."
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

# (op, checks) -> reason
KNOWN_FAILURES = {}


def known_failure(name, check):
    for (op, checks), reason in KNOWN_FAILURES.items():
        if op == name and (checks == "all" or check in checks.split()):
            return reason
    return None
