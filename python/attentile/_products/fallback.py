"""The products in PyTorch's own operators, for float64 on a GPU and other kinds of device."""

from typing import Any

import torch
from torch import Tensor

from attentile._feature_map import mapped
from attentile._masked import masked_product
from attentile._products import axes


def _lower_triangle(like: Tensor, rows: int, columns: int) -> Tensor:
    return like.new_ones(rows, columns, dtype=torch.bool).tril(columns - rows)


def above_diagonal(matrix: Tensor) -> Tensor:
    return ~_lower_triangle(matrix, *matrix.shape[-2:])


def _grouped_product(by_query: Tensor, by_key: Tensor, **masks: Tensor | None) -> Tensor:
    if min(by_query.dim(), by_key.dim()) == 2:
        return masked_product(by_query, by_key, **masks)
    heads = by_key.shape[-3]
    groups: Tensor = by_query.unflatten(-3, (heads, by_query.shape[-3] // max(heads, 1)))
    return masked_product(groups, by_key.unsqueeze(-3), **masks).flatten(-4, -3)


def scores(
    q: Tensor, k: Tensor, scale: float | None, causal: bool, feature_map: int, fill: float | None
) -> Tensor:
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    lower = _lower_triangle(q, q.shape[-2], k.shape[-2]) if causal else None
    out = (
        _grouped_product(mapped(q, feature_map), mapped(k, feature_map).mT, out_mask=lower) * scale
    )
    return out if not causal or fill is None else out.masked_fill(above_diagonal(out), fill)


def triangular(p: Tensor, v: Tensor, transpose: bool) -> Tensor:
    lower = _lower_triangle(p, *p.shape[-2:])
    if transpose:
        p, lower = p.mT, lower.mT
    return _grouped_product(p, v, a_mask=lower)


def batched(x: Tensor, y: Tensor, *options: Any) -> Tensor:
    roles = axes.both_roles(x.dim(), y.dim(), options[0])
    assert roles is not None, "the library has checked the axes"
    of_x, of_y = roles
    left = x.permute(*of_x.batching, of_x.free, of_x.contracted)
    return left @ y.permute(*of_y.batching, of_y.contracted, of_y.free)
