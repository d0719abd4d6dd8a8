"""A seeded slice of PyTorch's OpInfo database. `make opinfo` runs all of it."""

import contextlib
import random

import pytest

from opinfo import checks, exceptions

COMPARABLE = [name for name in checks.OPS if name not in exceptions.NOT_COMPARABLE]


@pytest.mark.parametrize("check", checks.CHECKS)
def test_a_slice_matches_eager(check):
    names = [name for name in COMPARABLE if not exceptions.known_failure(name, check)]
    compared = []
    for name in random.Random(check).sample(names, 300 if check == "float32" else 100):
        print(name)
        with contextlib.suppress(checks.NotApplicableError):
            compared.append(checks.run_check(name, check, limit=3))
    assert len(compared) >= 15


def test_exceptions_name_real_ops():
    named = {*exceptions.NOT_COMPARABLE, *(name for name, _ in exceptions.KNOWN_FAILURES)}
    assert named <= checks.OPS.keys()
