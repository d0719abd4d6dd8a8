"""The special functions that CHLO lacks, in float64, for a platform with no library."""

import functools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

_ROOT_PI = math.sqrt(math.pi)
_EULER = 0.5772156649015329
# Below these a power series cancels by less than 1e-10, and above them an asymptotic one is as
# good.
_OSCILLATING_FROM, _GROWING_FROM = 13, 20
_SERIES_TERMS, _ASYMPTOTIC_TERMS = 42, 22


def _polynomial(x: Tensor, coefficients: Iterable[float]) -> Tensor:
    total = torch.zeros_like(x)
    for coefficient in reversed(list(coefficients)):
        total = total * x + coefficient
    return total


def _series(order: float) -> list[float]:
    """Of J and I, in powers of x^2 / 4."""
    return [1 / math.factorial(k) / math.gamma(k + order + 1) for k in range(_SERIES_TERMS)]


def _hankel(order: float) -> list[float]:
    """Of all the Bessel functions at infinity, in powers of 1 / x."""
    terms = [1.0]
    for k in range(1, _ASYMPTOTIC_TERMS):
        terms.append(terms[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return terms


def _far_bessel(order: float, x: Tensor) -> tuple[Tensor, Tensor]:
    terms, step = _hankel(order), -1 / x.square()
    p, q = _polynomial(step, terms[::2]), _polynomial(step, terms[1::2]) / x
    angle, size = x - (order / 2 + 0.25) * math.pi, (2 / math.pi / x).sqrt()
    return size * (p * angle.cos() - q * angle.sin()), size * (p * angle.sin() + q * angle.cos())


def _j(order: float, x: Tensor) -> Tensor:
    near = (x / 2) ** order * _polynomial(-x.square() / 4, _series(order))
    return torch.where(x < _OSCILLATING_FROM, near, _far_bessel(order, x)[0])


def _y(order: int, x: Tensor) -> Tensor:
    def digamma(n: int) -> float:
        return sum(1 / k for k in range(1, n + 1)) - _EULER

    weights = [(digamma(k) + digamma(k + order)) * each for k, each in enumerate(_series(order))]
    rest = (x / 2) ** order * _polynomial(-x.square() / 4, weights) + order * 2 / x
    near = (2 * (x / 2).log() * _j(order, x) - rest) / math.pi
    found = torch.where(x < _OSCILLATING_FROM, near, _far_bessel(order, x)[1])
    return torch.where(x == 0, -torch.inf, found)


def _scaled_i0(signed: Tensor) -> Tensor:
    x = signed.abs()
    near = (-x).exp() * _polynomial(x.square() / 4, _series(0))
    far = _polynomial(-1 / x, _hankel(0)) / (2 * math.pi * x).sqrt()
    return torch.where(x < _GROWING_FROM, near, far)


def _scaled_k(order: float, x: Tensor) -> Tensor:
    """Its integral over cosh, for which the trapezoid rule converges exponentially."""
    count = 192
    step = 2 * (22 / x).sqrt().asinh() / count
    t = step[..., None] * (torch.arange(count, device=x.device) + 0.5)
    total = ((-2 * x[..., None] * (t / 2).sinh().square()).exp() * (order * t).cosh()).sum(-1)
    return torch.where(x == 0, torch.inf, torch.where(x == torch.inf, 0, total * step))


def _airy(x: Tensor) -> Tensor:
    root, zeta = x.abs().sqrt(), 2 / 3 * x.abs() ** 1.5
    falling = root / math.sqrt(3) / math.pi * _scaled_k(1 / 3, zeta) * (-zeta).exp()
    waving = root / 3 * (_j(1 / 3, zeta) + _j(-1 / 3, zeta))
    at_zero = 3 ** (-2 / 3) / math.gamma(2 / 3)
    return torch.where(x.abs() < 1e-12, at_zero, torch.where(x > 0, falling, waving))


def _erfcx(x: Tensor) -> Tensor:
    far = _polynomial(-0.5 / x.square(), [1, 1, 3, 15, 105, 945, 10395]) / (x * _ROOT_PI)
    return torch.where(x > 25, far, x.square().exp() * x.erfc())


def _log_ndtr(x: Tensor) -> Tensor:
    t = x / math.sqrt(2)
    return torch.where(x < -1, (_erfcx(-t) / 2).log() - t.square(), (-t.erfc() / 2).log1p())


def _ndtri(p: Tensor) -> Tensor:
    """2p - 1 loses a tiny p, so that tail takes Newton's steps."""
    logarithm = p.log()
    x = -(-2 * logarithm).sqrt()
    for _ in range(5):
        x = x - (_log_ndtr(x) - logarithm) * _erfcx(-x / math.sqrt(2)) * math.sqrt(math.pi / 2)
    return torch.where((p > 0) & (p < 1e-3), x, math.sqrt(2) * (2 * p - 1).erfinv())


def _chebyshev(kind: str, x: Tensor, given_degree: Tensor) -> Tensor:
    size, degree = x.abs(), given_degree.trunc()
    angle = torch.where(size < 1, size.acos(), size.acosh())

    def second_kind(n: Tensor) -> Tensor:
        turned = (n + 1) * angle
        ratio = torch.where(size < 1, turned.sin() / angle.sin(), turned.sinh() / angle.sinh())
        return torch.where(size == 1, n + 1, ratio)

    if kind == "t":
        found = torch.where(size < 1, (degree * angle).cos(), (degree * angle).cosh())
    else:
        share = {"u": 0, "v": -1, "w": 1}[kind] * torch.where(x < 0, -1, 1)
        found = second_kind(degree)
        found = torch.where(found.isinf(), found, found + share * second_kind(degree - 1))
    found = torch.where((x < 0) & (degree % 2 == 1), -found, found)
    return torch.where(degree < 0, 0, torch.where(degree == 0, 1, found))


def _shifted_chebyshev(kind: str, x: Tensor, degree: Tensor) -> Tensor:
    return _chebyshev(kind, 2 * x - 1, degree)


def _i0(x: Tensor) -> Tensor:
    return _scaled_i0(x) * x.abs().exp()


PORTABLE: dict[str, Callable[..., Tensor]] = {
    "i0": _i0,
    "special_airy_ai": _airy,
    "special_bessel_j0": lambda x: _j(0, x.abs()),
    "special_bessel_j1": lambda x: _j(1, x.abs()) * x.sign(),
    "special_bessel_y0": functools.partial(_y, 0),
    "special_bessel_y1": functools.partial(_y, 1),
    "special_erfcx": _erfcx,
    "special_i0e": _scaled_i0,
    "special_log_ndtr": _log_ndtr,
    "special_modified_bessel_i0": _i0,
    "special_modified_bessel_i1": torch.special.i1,
    "special_modified_bessel_k0": lambda x: _scaled_k(0, x) * (-x).exp(),
    "special_modified_bessel_k1": lambda x: _scaled_k(1, x) * (-x).exp(),
    "special_ndtri": _ndtri,
    "special_scaled_modified_bessel_k0": functools.partial(_scaled_k, 0),
    "special_scaled_modified_bessel_k1": functools.partial(_scaled_k, 1),
}
for _kind in "tuvw":
    PORTABLE[f"special_chebyshev_polynomial_{_kind}"] = functools.partial(_chebyshev, _kind)
    PORTABLE[f"special_shifted_chebyshev_polynomial_{_kind}"] = functools.partial(
        _shifted_chebyshev, _kind
    )
