"""attentile.sparse.scores: the scores that a threshold or top-k keeps, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attentile._arguments import autocast, autocast_type, check_call, integer, real
from attentile._errors import ArgumentError
from attentile._feature_map import mapped, read_feature_map, times_slope
from attentile._layout import batch_and_heads, wide_type
from attentile._masked import masked_product
from attentile._native.derivative import Derivative
from attentile._native.no_derivative import refuse_backward
from attentile._native.operator import Operator
from attentile._storage import check_storage
from attentile.sparse import _vnm_fallback
from attentile.sparse._bmm import bmm
from attentile.sparse._csr import BatchedCSR, from_result
from attentile.sparse._sparse_result import SparseOperation, save_pattern

_NAME = "scores"
# Below this scale, gradients are also summed from scaled factors, in case their sums overflow.
_SMALL_SCALE = 2.0**-12


class _Options(NamedTuple):
    scale: float
    threshold: float
    top_k: int
    causal: bool
    feature_map: int


def scores(
    q: Tensor,
    k: Tensor,
    *,
    scale: float = 1.0,
    feature_map: Literal["relu", "elu+1"] | None = None,
    causal: bool = False,
    threshold: float | None = None,
    top_k: int | None = None,
) -> BatchedCSR:
    """The largest of `scale * f(q) @ f(k).mT`, in memory that grows only with what is kept.

    Args:
        q: `[..., Hq, L, D]`, with any strides. Batch axes of size 1 broadcast.
        k: `[..., Hkv, S, D]`. Query head h uses head `h // (Hq / Hkv)`.
        feature_map: f, which is applied to q and k.
        causal: query i sees only the keys up to `i + S - L`.
        threshold: keeps the scores above it; by default 0. On a GPU the call waits for their count.
        top_k: keeps instead each row's largest, at most 256. Ties go to the lowest column.

    Returns:
        `[..., Hq, L, S]`, with sorted columns. NaN counts as largest, and so is kept. The values
        carry gradients to q and k.
    """
    check_call(_NAME, ("q", "k"), (q, k), optional=(False, False))
    if threshold is not None and top_k is not None:
        raise ArgumentError(f"{_NAME}: threshold is {threshold} and top_k is {top_k}; expected one")
    if top_k is not None and integer(_NAME, "top_k", top_k) < 1:
        raise ArgumentError(f"{_NAME}: top_k is {top_k}; expected 1 to 256")
    if (dtype := autocast_type(q)) is not None:
        q, k = autocast(q, dtype), autocast(k, dtype)
    options = _Options(
        real(_NAME, "scale", scale),
        0.0 if threshold is None else real(_NAME, "threshold", threshold),
        int(top_k or 0),
        bool(causal),
        read_feature_map(_NAME, feature_map),
    )
    return from_result(_SCORES.run((q, k), options, _shape(q, k)))


def _gradients(saved: Sequence[Tensor], given_options: Any, wanted: Any, given: Any) -> Any:
    """Two CSR x dense products. They are kept wide until the scale is in, as float16 is narrow."""
    (q, k, offsets, columns), options, grad = saved, _Options(*given_options[:-2]), given[0]
    check_storage(f"{_NAME} backward", ("q", "k", "the gradient of values"), (q, k, grad))
    wide = wide_type(q.dtype)
    shape, query_shape = _grouped_shape(q, k), (*_shape(q, k)[:-1], q.shape[-1])
    halves = math.sqrt(abs(options.scale))  # float32 may not hold the scale itself
    signed = math.copysign(halves, options.scale)

    def of_q(sparse: BatchedCSR, keys: Tensor) -> Tensor:
        product: Tensor = bmm(sparse, keys)
        return product.reshape(query_shape).sum_to_size(q.shape)

    def of_k(sparse: BatchedCSR, queries: Tensor) -> Tensor:
        rows = queries.expand(query_shape).reshape(*shape[:-1], q.shape[-1])
        product: Tensor = bmm(sparse.mT, rows)
        return product.sum_to_size(k.shape)

    def matrix(values: Tensor) -> BatchedCSR:
        return BatchedCSR(offsets, columns, values, shape, coalesced=True)

    sparse = matrix(grad.to(wide))

    def chain(x: Tensor, other: Tensor, multiply: Any) -> Tensor:
        factor = mapped(other.to(wide), options.feature_map)
        total = multiply(sparse, factor).mul_(halves).mul_(signed)
        if abs(options.scale) < _SMALL_SCALE and q.dtype != torch.float16:
            scaled_first = multiply(matrix(sparse.values * halves), factor * signed)
            total = total.where(total.isfinite(), scaled_first)
        return times_slope(total, x.to(wide), options.feature_map).to(x.dtype)

    with torch.autocast(q.device.type, enabled=False):
        grad_q = chain(q, k, of_q) if wanted[0] else None
        grad_k = chain(k, q, of_k) if wanted[1] else None
    return grad_q, grad_k


def _shape(q: Tensor, k: Tensor) -> tuple[int, ...]:
    return (*batch_and_heads(q, k), *q.shape[-2:-1], *k.shape[-2:-1])


def _grouped_shape(q: Tensor, k: Tensor) -> tuple[int, ...]:
    """The result's, with the rows of the query heads that share a key head in one matrix."""
    if len(shape := _shape(q, k)) == 2:
        return shape
    *batch, heads, queries, keys = shape
    key_heads = k.shape[-3] if k.dim() > 2 else 1
    return (*batch, key_heads, heads // max(key_heads, 1) * queries, keys)


def _from_dense_scores(tensors: Sequence[Tensor], options: _Options) -> Sequence[Tensor]:
    """PyTorch's own operators, for float64 on a GPU and for other kinds of device."""
    (q, k), shape = tensors, _shape(*tensors)
    queries, keys = shape[-2:]
    left, right = (mapped(x.to(wide_type(x.dtype)), options.feature_map) for x in (q, k))
    left = left.expand(*shape[:-1], -1)
    left = left.reshape(*_grouped_shape(q, k)[:-1], q.shape[-1])
    grouped = left.detach() @ right.detach().mT
    full = (grouped * options.scale).reshape(shape)
    kept = torch.ones_like(full, dtype=torch.bool).tril(keys - queries if options.causal else keys)
    if options.top_k:
        best = _vnm_fallback.largest(full.where(kept, -math.inf), options.top_k)
        kept &= torch.zeros_like(kept).scatter(-1, best, True)
    else:
        kept &= ~(full <= options.threshold)
    offsets = torch.nn.functional.pad(kept.sum(-1).flatten().cumsum(0), (1, 0))
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
        grouped = masked_product(left, right.mT, out_mask=kept.reshape(grouped.shape))
        full = (grouped * options.scale).reshape(shape)
    return full[kept].to(q.dtype), offsets, kept.nonzero()[:, -1].int()


_SCORES = SparseOperation(
    _NAME,
    Operator("sparse_scores_count"),
    Operator("sparse_scores"),
    _from_dense_scores,
    Derivative(save_pattern, _gradients),
    lambda _: dict.fromkeys("qk", "...Hld"),
)
refuse_backward(_SCORES.fill, _NAME)
