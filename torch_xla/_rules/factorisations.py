"""Linear algebra for a platform with no library: StableHLO's two ops, and unrolled eliminations."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Each column adds some thirty nodes to the program.
_MOST_UNROLLED = 64

Results = Sequence[Tensor] | None
PORTABLE: dict[str, Callable[..., Results]] = {}


def _portable(name: str) -> Callable[[Callable[..., Results]], Callable[..., Results]]:
    return lambda function: PORTABLE.setdefault(name, function)


def _identity(like: Tensor, size: int) -> Tensor:
    eye = torch.eye(size, device=like.device).to(like.dtype)
    return eye.expand(*like.shape[:-2], size, size)


def _solve(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (each.expand(*batch, *each.shape[-2:]) for each in (a, b))
    solution: Tensor = torch.ops.lockstep.solve_triangular(a, b, not upper, unit)
    return solution


def _first_where(is_bad: Tensor) -> Tensor:
    """LAPACK's `info`: the place of the first, counted from 1, or else 0."""
    return torch.where(is_bad.any(-1), is_bad.int().argmax(-1) + 1, 0).int()


@_portable("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool
) -> Results:
    if left:
        return [_solve(a, b, upper, unitriangular)]
    return [_solve(a.mT, b.mT, not upper, unitriangular).mT]


@_portable("triangular_solve")
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Results:
    return _solve(a.mT if transpose else a, b, upper != transpose, unit), a


@_portable("linalg_cholesky_ex")
def cholesky(a: Tensor, *, upper: bool, check_errors: bool) -> Results:
    lower = torch.ops.lockstep.cholesky(a.mH if upper else a).tril()
    info = _first_where(~(lower.diagonal(0, -2, -1).real > 0))
    return lower.mH if upper else lower, info


@_portable("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Sequence[Tensor]:
    lower = factor.mH if upper else factor
    return [_solve(lower.mH, _solve(lower, b, upper=False), upper=True)]


@_portable("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool) -> Results:
    return cholesky_solve(_identity(factor, factor.size(-1)), factor, upper)


def _swap_rows(x: Tensor, row: int, other: Tensor) -> Tensor:
    places, other = torch.arange(x.size(-2), device=x.device), other[..., None]
    sources = torch.where(places == row, other, torch.where(places == other, row, places))
    return x.gather(-2, sources[..., None].expand(x.shape))


@_portable("linalg_lu_factor_ex")
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Results:
    if min(a.shape[-2:]) > _MOST_UNROLLED:
        return None
    rows, columns = (torch.arange(size, device=a.device) for size in a.shape[-2:])
    pivots = []
    for k in range(min(a.shape[-2:])):
        column = a[..., k]
        sizes = torch.view_as_real(column).abs().sum(-1) if a.is_complex() else column.abs()
        pivots.append(torch.where(rows >= k if pivot else rows == k, sizes, -1).argmax(-1))
        a = _swap_rows(a, k, pivots[-1])
        top, is_below = a[..., k : k + 1, :], (rows > k)[:, None]
        corner = top[..., k : k + 1]
        factors = a[..., k : k + 1] / torch.where(corner == 0, 1, corner)
        a = torch.where(is_below & (columns > k), a - factors * top, a)
        a = torch.where(is_below & (columns == k), factors, a)
    return a, torch.stack(pivots, -1).int() + 1, _first_where(a.diagonal(0, -2, -1) == 0)


def _permutation(lu: Tensor, pivots: Tensor) -> Tensor:
    """The matrix P, for which the factored matrix is P L U."""
    moved = _identity(lu, lu.size(-2))
    for k in range(pivots.size(-1)):
        moved = _swap_rows(moved, k, pivots[..., k].long() - 1)
    return moved.mT


@_portable("lu_unpack")
def lu_unpack(lu: Tensor, pivots: Tensor, unpack_data: bool, unpack_pivots: bool) -> Results:
    size = min(lu.shape[-2:])
    if size > _MOST_UNROLLED:
        return None
    nothing = lu.new_empty(0)
    lower = lu[..., :size].tril(-1) + _identity(lu, lu.size(-2))[..., :size]
    triangles = (lower, lu[..., :size, :].triu()) if unpack_data else (nothing, nothing)
    return _permutation(lu, pivots) if unpack_pivots else nothing, *triangles


@_portable("linalg_lu")
def lu(a: Tensor, *, pivot: bool) -> Results:
    factored = lu_factor(a, pivot=pivot)
    return lu_unpack(factored[0], factored[1], True, pivot) if factored else None


@_portable("linalg_lu_solve")
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool, adjoint: bool) -> Results:
    if lu.size(-1) > _MOST_UNROLLED:
        return None
    x, order = b if left else b.mH, _permutation(lu, pivots)
    if left != adjoint:
        x = _solve(lu, _solve(lu, order.mT @ x, upper=False, unit=True), upper=True)
    else:
        x = order @ _solve(lu.mH, _solve(lu.mH, x, upper=False), upper=True, unit=True)
    return [x if left else x.mH]


@_portable("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Results:
    if not (factored := lu_factor(a)):
        return None
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    columns = b[..., None] if is_vector else b
    (x,) = lu_solve(factored[0], factored[1], columns, left=left, adjoint=False) or ()
    return x[..., 0] if is_vector else x, *factored


@_portable("linalg_inv_ex")
def inverse(a: Tensor, *, check_errors: bool) -> Results:
    solved = solve(a, _identity(a, a.size(-1)))
    return (solved[0], solved[3]) if solved else None


def _parity(pivots: Tensor) -> Tensor:
    swaps = pivots != torch.arange(1, pivots.size(-1) + 1, device=pivots.device)
    return 1 - 2 * (swaps.sum(-1) & 1)


@_portable("_linalg_det")
def determinant(a: Tensor) -> Results:
    if not (factored := lu_factor(a)):
        return None
    lu, pivots, _ = factored
    return lu.diagonal(0, -2, -1).prod(-1) * _parity(pivots), lu, pivots


@_portable("_linalg_slogdet")
def log_determinant(a: Tensor) -> Results:
    if not (factored := lu_factor(a)):
        return None
    lu, pivots, _ = factored
    diagonal = lu.diagonal(0, -2, -1)
    return diagonal.sgn().prod(-1) * _parity(pivots), diagonal.abs().log().sum(-1), lu, pivots


@_portable("linalg_qr")
def qr(a: Tensor, mode: str) -> Results:
    """By Householder's reflections, with LAPACK's signs."""
    size = min(a.shape[-2:])
    if size > _MOST_UNROLLED or a.is_complex():
        return None
    rows = torch.arange(a.size(-2), device=a.device)[:, None]
    reflections = []
    for k in range(size):
        head, tail = a[..., k : k + 1, k : k + 1], torch.where(rows > k, a[..., k : k + 1], 0)
        rest = torch.linalg.vector_norm(tail, dim=-2, keepdim=True)
        image = -torch.hypot(head, rest).copysign(head)
        normal = torch.where(rows == k, 1, tail / torch.where(rest == 0, 1, head - image))
        weighted = normal * torch.where(rest == 0, 0, (image - head) / image)
        a = a - weighted * (normal.mT @ a)
        reflections.append((normal, weighted))
    width = a.size(-2) if mode == "complete" else size
    q = (rows == torch.arange(width, device=a.device)).to(a.dtype).expand(*a.shape[:-1], width)
    for normal, weighted in reversed(reflections):
        q = q - weighted * (normal.mT @ q)
    return a.new_empty(0) if mode == "r" else q, a[..., :width, :].triu()


@_portable("linalg_matrix_exp")
def matrix_exp(given: Tensor) -> Results:
    """Taylor's series of a power of two's share, squared back up. That needs float64."""
    most_squarings, terms = 24, 14
    a = given.to(torch.promote_types(given.dtype, torch.float64))
    norm = a.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    squarings = (norm.log2().ceil() + 1).clamp(min=0)
    share, identity = a * (-squarings).exp2(), _identity(a, a.size(-1))
    power = identity
    for term in range(terms, 0, -1):
        power = identity + share @ power / term
    for step in range(most_squarings):
        power = torch.where(squarings > step, power @ power, power)
    return [torch.where(squarings <= most_squarings, power, torch.nan)]
