"""Distances between rows: by the platform's library, which holds no gaps, or else portably."""

import math

import torch
from torch import Tensor

from torch_xla._rules import library
from torch_xla._rules.registry import rule


def _suits_library(*tensors: Tensor) -> bool:
    are_usual = all(x.numel() > 0 and x.is_floating_point() for x in tensors)
    return are_usual and library.suits_batches()


def _terms_of_gradient(grad: Tensor, gaps: Tensor, p: float, distances: Tensor) -> Tensor:
    lengths = distances.unsqueeze(-1)
    shares = gaps.abs() == lengths if p == math.inf else (gaps.abs() / lengths) ** (p - 1)
    return grad.unsqueeze(-1) * torch.where((gaps == 0) | (p == 0), 0, gaps.sign() * shares)


@rule("_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor | None:
    if p < 0 or a.dtype != b.dtype or a.shape[-1] != b.shape[-1] or a.element_size() < 4:
        return None
    distances: Tensor = torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)
    return distances.contiguous()


@rule("_cdist_backward")
def cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    if _suits_library(grad, a):
        result = a.new_empty(*grad.shape[:-1], a.size(-1))
        grad, a, b, distances = (x.contiguous() for x in (grad, a, b, distances))
        return library.call("_cdist_backward", [result], grad, a, b, p, distances)[0]
    return _terms_of_gradient(grad, a.unsqueeze(-2) - b.unsqueeze(-3), p, distances).sum(-2)


@rule("_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor | None:
    if x.dim() != 2 or x.element_size() < 4:
        return None
    if len(x) > 1 and _suits_library(x):
        result = x.new_empty(math.comb(len(x), 2))
        return library.call("_pdist_forward", [result], x, p)[0]
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    distances: Tensor = torch.linalg.vector_norm(x[first] - x[second], p, -1)
    return distances


@rule("_pdist_backward")
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    if _suits_library(grad, x):
        return library.call("_pdist_backward", [x.new_empty(x.shape)], grad, x, p, distances)[0]
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    terms = _terms_of_gradient(grad, x[first] - x[second], p, distances)
    return torch.zeros_like(x).index_add_(0, first, terms).index_add_(0, second, -terms)
