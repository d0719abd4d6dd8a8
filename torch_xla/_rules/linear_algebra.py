"""Factorisations, and what is solved with them: by the platform's LAPACK, or else portably."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_xla._rules import factorisations, library
from torch_xla._rules.registry import op_named, rule_if_known

_DIRECT = """
    _linalg_det _linalg_slogdet _linalg_solve_ex cholesky_inverse cholesky_solve geqrf
    linalg_cholesky_ex linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex
    linalg_ldl_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_qr
    linalg_solve_triangular lu_unpack ormqr triangular_solve
"""
# These may not converge, and programs catch that at their line. So they wait, as they do on CUDA.
_ITERATIVE = "_linalg_eigh _linalg_eigvals _linalg_svd linalg_eig linalg_matrix_sqrth linalg_polar"
_PLACE_OF_LU = {"_linalg_det": 1, "_linalg_slogdet": 2, "_linalg_solve_ex": 1}
_ONE_IN_16_BITS = "linalg_matrix_exp", torch.bfloat16
_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def _outputs_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    a = args[0]
    if name == "geqrf":  # It has no meta function.
        return [a.new_empty(a.mT.shape).mT, a.new_empty(*a.shape[:-2], min(a.shape[-2:]))]
    outputs = library.outputs_of(name, args, kwargs)
    # The meta functions of these two lay their last result out as CUDA does.
    if name in ("_linalg_svd", "linalg_eig") and outputs[-1].dim() > 1:
        outputs[-1] = outputs[-1].new_empty(outputs[-1].mT.shape).mT
    return outputs


@functools.cache
def _keeps_lu_of_transpose(name: str, is_contiguous: bool, is_complex: bool) -> bool:
    """Eager saves itself a copy so, for some layouts, and its gradients count on that."""
    a = torch.tensor(
        [[4.0, 1], [2, 3]], dtype=torch.complex64 if is_complex else None, device="cpu"
    )
    a = a if is_contiguous else a.mT.contiguous().mT
    results = op_named(name)(*[a] * (2 if name == "_linalg_solve_ex" else 1))
    return bool(results[_PLACE_OF_LU[name]][0, 1] != a[0, 1])


def _match_lu(name: str, a: Tensor, outputs: list[Tensor]) -> None:
    """A library is given a contiguous matrix, and the portable code never transposes."""
    wanted = _keeps_lu_of_transpose(name, a.is_contiguous(), a.is_complex())
    if wanted != (library.exists() and _keeps_lu_of_transpose(name, True, a.is_complex())):
        place = _PLACE_OF_LU[name]
        outputs[place : place + 2] = torch.linalg.lu_factor_ex(a.mT if wanted else a)[:2]


def _lowered(name: str, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    tensors = [each for each in args if isinstance(each, Tensor)]
    dtypes = {each.dtype for each in tensors} - {torch.int32}
    is_supported = args[0].dtype in _DTYPES or (
        (name, args[0].dtype) == _ONE_IN_16_BITS and library.exists()
    )
    if (
        len(dtypes) != 1
        or not is_supported
        or not all(each.device.type == "xla" for each in tensors)
    ):
        return None
    must_raise = kwargs.get("check_errors", False)
    options = kwargs | {"check_errors": False} if must_raise else kwargs
    outputs = _outputs_of(name, args, options)
    if not library.exists():
        if not any(each.numel() for each in outputs):
            return outputs
        portable = factorisations.PORTABLE.get(name)
        is_empty = any(each.numel() == 0 for each in tensors)
        if not portable or is_empty:
            return None
        results = portable(*args, **options)
        outputs = [each.copy_(result) for each, result in zip(outputs, results, strict=True)]
    elif name in _ITERATIVE.split():
        return outputs if library.attempt(name, outputs, *args, **options).item() else None
    else:
        outputs = library.call(name, outputs, *args, **options)
    if name in _PLACE_OF_LU:
        _match_lu(name, args[0], outputs)
    return None if must_raise and outputs[-1].any().item() else outputs


for _name in f"{_DIRECT} {_ITERATIVE}".split():
    rule_if_known(_name)(functools.partial(_lowered, _name))
