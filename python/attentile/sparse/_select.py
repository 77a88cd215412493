"""attentile.sparse.select: each query's best keys."""

import math

import torch
from torch import Tensor

from attentile._arguments import autocast, autocast_unless_float32, integer, real
from attentile._layout import Spec, broadcast_shape, dense, wide_type
from attentile._native.mapping import Fold, MappedCall, into_batch_or_heads
from attentile._native.operation import Operation
from attentile._native.operator import Options, Tensors

_NAME = "sparse.select"
_FALLBACK_PRODUCTS = 1 << 25  # how many the formula for other devices holds at once


def select(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    top_k: int,
    *,
    scale: float = 1.0,
    causal: bool = False,
    query_offset: int | Tensor | None = None,
    key_ranges: Tensor | None = None,
) -> Tensor:
    """Lists each query's `top_k` best keys, without ever holding all the scores.

    Key j's score for query i is the sum over h of `weights[h, i] * relu(scale * q[h, i] @ k[j])`.

    Args:
        q: `[..., H, L, D]`, with any strides. Batch axes of size 1 broadcast.
        k: `[..., S, D]`, which all heads share.
        weights: `[..., H, L]`; q's type or float32. They may be negative.
        top_k: at most 4096.
        causal: keeps `j <= i + query_offset`.
        query_offset: an integer, or an integer `[...]` tensor. The default, `S - L`, aligns the
            last query with the last key.
        key_ranges: integers that broadcast to `[..., L, 2]`; each query keeps `lo <= j < hi`.

    Returns:
        int32 `[..., L, top_k]`: the keys in ascending order, followed by -1 where a query sees
        fewer. Ties go to the lowest key, and NaN counts as largest. No gradient flows through them.
    """
    offsets = None
    if isinstance(query_offset, Tensor):
        offsets, query_offset = query_offset, None
    options = (
        integer(_NAME, "top_k", top_k),
        real(_NAME, "scale", scale),
        bool(causal),
        None if query_offset is None else integer(_NAME, "query_offset", query_offset),
    )
    factors = [x.detach() if isinstance(x, Tensor) else x for x in (q, k, weights)]
    indices: Tensor = _SELECT((*factors, offsets, key_ranges), options)
    return indices


def _batch(tensors: Tensors) -> list[int]:
    q, k, weights = tensors[:3]
    return broadcast_shape(q.shape[:-3], k.shape[:-2], weights.shape[:-2])


def _layouts(tensors: Tensors, options: Options) -> list[Spec | None]:
    return [dense([*_batch(tensors), *tensors[0].shape[-2:-1], max(options[0], 0)], torch.int32)]


def _cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    q, k, weights, *rest = tensors
    return autocast(q, dtype), autocast(k, dtype), autocast_unless_float32(weights, dtype), *rest


def _visible_ranges(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """Each query's first visible key and the one after its last, as `[..., L, 1]`."""
    (q, k, _, offsets, key_ranges), (_, _, causal, offset) = tensors, options
    queries, keys = q.shape[-2], k.shape[-2]
    low = q.new_zeros((*_batch(tensors), queries, 1), dtype=torch.int64)
    high = low + keys
    if causal:
        if offsets is None:
            offset = keys - queries if offset is None else max(min(offset, keys), -queries)
        else:
            offset = offsets.long().clamp(-queries, keys)[..., None, None]
        high = high.minimum(torch.arange(1, queries + 1, device=q.device)[:, None] + offset)
    if key_ranges is not None:
        low, high = low.maximum(key_ranges[..., :1]), high.minimum(key_ranges[..., 1:])
    return low, high


def _formula(tensors: Tensors, options: Options) -> Tensor:
    """PyTorch's own operators, for float64 on a GPU and for other kinds of device."""
    q, k, weights = (x.to(wide_type(tensors[0].dtype)) for x in tensors[:3])
    (top_k, scale), (heads, queries), keys = options[:2], q.shape[-3:-1], k.shape[-2]
    weights = weights.expand(*weights.shape[:-2], heads, queries)
    low, high = _visible_ranges(tensors, options)
    step = max(_FALLBACK_PRODUCTS // max(math.prod(low.shape[:-2]) * heads * keys, 1), 1)
    lists = []
    for first in range(0, max(queries, 1), step):
        rows = slice(first, first + step)
        with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
            products = torch.einsum("...hld,...sd->...hls", q[..., rows, :], k)
        scores = ((products * scale).relu() * weights[..., rows, None]).sum(-3)
        # A GPU sorts by bits, which may differ between two zeros and between two NaNs.
        scores = (scores + 0.0).where(scores == scores, math.nan)
        order = scores.argsort(dim=-1, descending=True, stable=True)
        visible = (order >= low[..., rows, :]) & (order < high[..., rows, :])
        best = order.where(visible & (visible.cumsum(-1) <= top_k), keys).sort().values[..., :top_k]
        lists.append(best.where(best < keys, -1).int())
    return torch.nn.functional.pad(torch.cat(lists, -2), (0, max(top_k - keys, 0)), value=-1)


def _fold(call: MappedCall) -> Fold | None:
    """None where folding would hide that k or weights has the wrong axes."""
    fits = all(2 <= len(call.shapes[name]) < len(call.shapes["q"]) for name in ("k", "weights"))
    return into_batch_or_heads(call) if fits else None


_AXES = {
    "q": "...ild",
    "k": "...sd",
    "weights": "...il",
    "query_offsets": "...",
    "key_ranges": "...l2",
    "indices": "...ln",
}
_SELECT = Operation(
    "sparse_select", _layouts, formula=_formula, cast=_cast, axes=_AXES, fold=_fold, label=_NAME
)
