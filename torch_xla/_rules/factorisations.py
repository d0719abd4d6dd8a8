"""Linear algebra for a platform with no library: StableHLO's two ops, and eliminations as loops."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_xla._rules import loops

Results = Sequence[Tensor]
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
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Results:
    lower = factor.mH if upper else factor
    return [_solve(lower.mH, _solve(lower, b, upper=False), upper=True)]


@_portable("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool) -> Results:
    return cholesky_solve(_identity(factor, factor.size(-1)), factor, upper)


def _line(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, index[None])


def _swap_rows(x: Tensor, row: Tensor, other: Tensor) -> Tensor:
    places = torch.arange(x.size(-2), device=x.device)
    sources = torch.where(places == row, other, torch.where(places == other, row, places))
    return x.gather(-2, sources[..., None].expand(x.shape))


@_portable("linalg_lu_factor_ex")
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Results:
    rows, columns = (torch.arange(size, device=a.device) for size in a.shape[-2:])
    count = min(a.shape[-2:])

    def eliminate(k: Tensor, a: Tensor, pivots: Tensor) -> Results:
        column = _line(a, -1, k)[..., 0]
        sizes = torch.view_as_real(column).abs().sum(-1) if a.is_complex() else column.abs()
        chosen = torch.where(rows >= k if pivot else rows == k, sizes, -1).argmax(-1, keepdim=True)
        a = _swap_rows(a, k, chosen)
        top, is_below = _line(a, -2, k), (rows > k)[:, None]
        corner = _line(top, -1, k)
        factors = _line(a, -1, k) / torch.where(corner == 0, 1, corner)
        a = torch.where(is_below & (columns > k), a - factors * top, a)
        a = torch.where(is_below & (columns == k), factors, a)
        return a, torch.where(rows[:count] == k, chosen, pivots)

    a, pivots = loops.repeat(count, eliminate, a, rows.new_zeros(*a.shape[:-2], count))
    return a, pivots.int() + 1, _first_where(a.diagonal(0, -2, -1) == 0)


def _permutation(lu: Tensor, pivots: Tensor) -> Tensor:
    """The matrix P, for which the factored matrix is P L U."""
    rows = torch.arange(lu.size(-2), device=lu.device)

    def swap(k: Tensor, order: Tensor) -> Results:
        return [_swap_rows(order, k, _line(pivots, -1, k).long() - 1)]

    (order,) = loops.repeat(pivots.size(-1), swap, rows[:, None].expand(*pivots.shape[:-1], -1, 1))
    return (order == rows).to(lu.dtype).mT


@_portable("lu_unpack")
def lu_unpack(lu: Tensor, pivots: Tensor, unpack_data: bool, unpack_pivots: bool) -> Results:
    size, nothing = min(lu.shape[-2:]), lu.new_empty(0)
    lower = lu[..., :size].tril(-1) + _identity(lu, lu.size(-2))[..., :size]
    triangles = (lower, lu[..., :size, :].triu()) if unpack_data else (nothing, nothing)
    return _permutation(lu, pivots) if unpack_pivots else nothing, *triangles


@_portable("linalg_lu")
def lu(a: Tensor, *, pivot: bool) -> Results:
    factored = lu_factor(a, pivot=pivot)
    return lu_unpack(factored[0], factored[1], True, pivot)


@_portable("linalg_lu_solve")
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool, adjoint: bool) -> Results:
    x, order = b if left else b.mH, _permutation(lu, pivots)
    if left != adjoint:
        x = _solve(lu, _solve(lu, order.mT @ x, upper=False, unit=True), upper=True)
    else:
        x = order @ _solve(lu.mH, _solve(lu.mH, x, upper=False), upper=True, unit=True)
    return [x if left else x.mH]


@_portable("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Results:
    factored = lu_factor(a)
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    columns = b[..., None] if is_vector else b
    (x,) = lu_solve(factored[0], factored[1], columns, left=left, adjoint=False)
    return x[..., 0] if is_vector else x, *factored


@_portable("linalg_inv_ex")
def inverse(a: Tensor, *, check_errors: bool) -> Results:
    solved = solve(a, _identity(a, a.size(-1)))
    return solved[0], solved[3]


def _parity(pivots: Tensor) -> Tensor:
    swaps = pivots != torch.arange(1, pivots.size(-1) + 1, device=pivots.device)
    return 1 - 2 * (swaps.sum(-1) & 1)


@_portable("_linalg_det")
def determinant(a: Tensor) -> Results:
    lu, pivots, _ = lu_factor(a)
    return lu.diagonal(0, -2, -1).prod(-1) * _parity(pivots), lu, pivots


@_portable("_linalg_slogdet")
def log_determinant(a: Tensor) -> Results:
    lu, pivots, _ = lu_factor(a)
    diagonal = lu.diagonal(0, -2, -1)
    return diagonal.sgn().prod(-1) * _parity(pivots), diagonal.abs().log().sum(-1), lu, pivots


@_portable("geqrf")
def reflections(a: Tensor) -> Results:
    """Householder's, with LAPACK's signs: R with their normals below it, and their weights."""
    rows, columns = (torch.arange(size, device=a.device) for size in a.shape[-2:])
    rows, count = rows[:, None], min(a.shape[-2:])

    def reflect(k: Tensor, a: Tensor, weights: Tensor) -> Results:
        column = _line(a, -1, k)
        head, tail = _line(column, -2, k), torch.where(rows > k, column, 0)
        rest = torch.linalg.vector_norm(tail, dim=-2, keepdim=True)
        is_done = (rest == 0) & (head == head.real)
        image = torch.where(is_done, head.real, -torch.hypot(head.abs(), rest).copysign(head.real))
        normal = torch.where(rows == k, 1, tail / torch.where(is_done, 1, head - image))
        weight = torch.where(is_done, 0, (image - head) / image)
        a = torch.where(columns > k, a - weight.conj() * normal * (normal.mH @ a), a)
        a = torch.where((columns == k) & (rows >= k), torch.where(rows == k, image, normal), a)
        return a, torch.where(columns[:count] == k, weight[..., 0], weights)

    return loops.repeat(count, reflect, a, a.new_zeros(*a.shape[:-2], count))


def _reflected(x: Tensor, normals: Tensor, weights: Tensor, undoes: bool = False) -> Tensor:
    """Q x, or the adjoint of Q times x."""
    rows, count = torch.arange(x.size(-2), device=x.device)[:, None], weights.size(-1)

    def reflect(done: Tensor, x: Tensor) -> Results:
        k = done if undoes else count - 1 - done
        normal = torch.where(rows > k, _line(normals, -1, k), (rows == k).to(x.dtype))
        weight = _line(weights, -1, k)[..., None]
        return [x - (weight.conj() if undoes else weight) * normal * (normal.mH @ x)]

    return loops.repeat(count, reflect, x)[0] if count else x


@_portable("linalg_householder_product")
def householder_product(normals: Tensor, weights: Tensor) -> Results:
    columns = _identity(normals, normals.size(-2))[..., : normals.size(-1)]
    return [_reflected(columns, normals, weights)]


@_portable("ormqr")
def multiply_by_q(
    normals: Tensor, weights: Tensor, x: Tensor, left: bool, adjoint: bool
) -> Results:
    if left:
        return [_reflected(x, normals, weights, adjoint)]
    return [_reflected(x.mH, normals, weights, not adjoint).mH]


@_portable("linalg_qr")
def qr(a: Tensor, mode: str) -> Results:
    packed, weights = reflections(a)
    width = a.size(-2) if mode == "complete" else min(a.shape[-2:])
    columns = _identity(a, a.size(-2))[..., :width]
    q = a.new_empty(0) if mode == "r" else _reflected(columns, packed, weights)
    return q, packed[..., :width, :].triu()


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
