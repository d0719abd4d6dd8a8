"""The special functions that take as many steps as their arguments demand. All are in float64."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_xla._rules import loops

# From here on an expansion is right to 1e-10, and the loops would take thousands of passes.
_LARGE = 1e5

# From the degree k and the polynomials of degrees k - 1 and k, that of degree k + 1.
Step = Callable[[Tensor, Tensor, Tensor], Tensor]


def _polynomial(x: Tensor, given_degree: Tensor, step: Step) -> Tensor:
    degree = torch.where(given_degree.isfinite(), given_degree.trunc(), -1)
    ones = torch.ones_like(x + degree)

    def raise_degree(k: Tensor, lower: Tensor, last: Tensor) -> Sequence[Tensor]:
        found = torch.where(k < degree, step(k.double(), lower, last), last)
        return ((k + 1 < degree) & ~found.isnan()).any(), last, found

    _, found = loops.repeat_while(raise_degree, (degree > 0).any(), torch.zeros_like(ones), ones)
    return torch.where(degree < 0, 0, found)


def _hermite(factor: int, x: Tensor, degree: Tensor) -> Tensor:
    """The physicists' has a factor of 2, and the probabilists' of 1."""
    return _polynomial(x, degree, lambda k, lower, last: factor * (x * last - k * lower))


def _laguerre(x: Tensor, degree: Tensor) -> Tensor:
    return _polynomial(
        x, degree, lambda k, lower, last: ((2 * k + 1 - x) * last - k * lower) / (k + 1)
    )


def _legendre(x: Tensor, degree: Tensor) -> Tensor:
    return _polynomial(
        x, degree, lambda k, lower, last: ((2 * k + 1) * x * last - k * lower) / (k + 1)
    )


def _lower_series(a: Tensor, x: Tensor) -> Tensor:
    def add_term(k: Tensor, term: Tensor, total: Tensor) -> Sequence[Tensor]:
        term = term * x / (a + k + 1)
        return (term > 1e-17 * total).any(), term, total + term

    return loops.repeat_while(add_term, x.new_ones((), dtype=torch.bool), 1 / a, 1 / a)[1]


def _upper_fraction(a: Tensor, x: Tensor) -> Tensor:
    """By Lentz's method."""

    def deepen(done: Tensor, c: Tensor, d: Tensor, value: Tensor) -> Sequence[Tensor]:
        k = done + 1
        numerator, denominator = k * (a - k), x - a + 2 * k + 1
        c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
        return ((c * d - 1).abs() > 4e-15).any(), c, d, value * c * d

    first, go = 1 / (x - a + 1), x.new_ones((), dtype=torch.bool)
    return loops.repeat_while(deepen, go, torch.full_like(first, torch.inf), first, first)[2]


def _by_temme(is_upper: bool, a: Tensor, x: Tensor) -> Tensor:
    """The first term of his expansion for a large `a`."""
    gap = x / a - 1
    eta = (2 * (gap - gap.log1p())).sqrt().copysign(gap)
    factor = torch.where(gap.abs() < 1e-3, eta / 12 - 1 / 3, 1 / gap - 1 / eta)
    rest = factor * (-a * eta.square() / 2).exp() / (2 * math.pi * a).sqrt()
    sign = 1 if is_upper else -1
    return (sign * eta * (a / 2).sqrt()).erfc() / 2 + sign * rest


def _incomplete_gamma(is_upper: bool, given_a: Tensor, given_x: Tensor) -> Tensor:
    a, x = torch.broadcast_tensors(given_a, given_x)
    size = (a * x.log() - x - a.lgamma()).exp()
    is_plain, is_near = (a > 0) & (x > 0) & (a + x).isfinite(), x < a + 1
    is_large = is_plain & (a > _LARGE)
    # An element that a loop is not for gets arguments with which it ends at once.
    by_series, by_fraction = (
        is_plain & ~is_large & (size > 0) & each for each in (is_near, ~is_near)
    )
    lower = size * _lower_series(torch.where(by_series, a, 1), torch.where(by_series, x, 0))
    upper = size * _upper_fraction(torch.where(by_fraction, a, 1), torch.where(by_fraction, x, 2))
    part = torch.where(is_plain, torch.where(is_near, lower, upper), 0)
    is_lower_part = torch.where(is_plain, is_near, x < a)
    found = torch.where(is_lower_part == is_upper, 1 - part, part)
    found = torch.where(is_large, _by_temme(is_upper, a, x), found)
    is_defined = (a >= 0) & (x >= 0) & (is_plain | (a != x))
    return torch.where(is_defined, found, torch.nan)


PORTABLE: dict[str, Callable[..., Tensor]] = {
    "igamma": functools.partial(_incomplete_gamma, False),
    "igammac": functools.partial(_incomplete_gamma, True),
    "special_hermite_polynomial_h": functools.partial(_hermite, 2),
    "special_hermite_polynomial_he": functools.partial(_hermite, 1),
    "special_laguerre_polynomial_l": _laguerre,
    "special_legendre_polynomial_p": _legendre,
}
