"""Attention over a cache in PyTorch's own operators. It reads the lengths on the host."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from attentile._attention import fallback
from attentile._attention.arguments import CachedInputs, Inputs, Options


def run(inputs: CachedInputs, given: Sequence[Any], out: Tensor, lse: Tensor) -> None:
    """Writes out and lse. The offsets, lengths, pages and scales have been checked."""
    *shared, _, uniform_k_scale, uniform_v_scale = given
    options = Options(*shared)
    caches = (inputs.k_cache, inputs.v_cache)
    scales = [
        (uniform or 1.0) if of_heads is None else of_heads.reshape(-1, 1)
        for of_heads, uniform in (
            (inputs.k_scale, uniform_k_scale),
            (inputs.v_scale, uniform_v_scale),
        )
    ]
    if inputs.cu_seqlens_q is None:
        spans = [slice(None)] * len(out)
    else:
        spans = [slice(*ends) for ends in pairwise(inputs.cu_seqlens_q.tolist())]
        q, k, v = (None if x is None else x.transpose(0, 1) for x in (inputs.q, inputs.k, inputs.v))
        inputs = inputs._replace(q=cast(Tensor, q), k=k, v=v)
        out, lse = out.zero_().transpose(0, 1), lse.fill_(-math.inf)

    lengths = inputs.cache_lengths.reshape(-1).expand(len(spans)).tolist()
    slots = [_slots(inputs, options, item, lengths[item], span) for item, span in enumerate(spans)]
    for cache, new, scale in zip(caches, (inputs.k, inputs.v), scales, strict=True):
        for item, (outer, row) in enumerate(slots if new is not None else []):
            tokens = _own(new, item, 3)[:, spans[item]].transpose(0, 1)
            if cache.dtype == torch.float8_e4m3fn:
                tokens = (tokens.to(lse.dtype) / scale).clamp(-448, 448).to(cache.dtype)
            cache[outer[lengths[item] :], :, row[lengths[item] :]] = tokens
    for item, (outer, row) in enumerate(slots):
        k, v = (
            (cache[outer.clamp(min=0), :, row].to(lse.dtype) * scale)
            .transpose(0, 1)
            .masked_fill((outer < 0)[:, None], 0)
            for cache, scale in zip(caches, scales, strict=True)
        )
        q, ranges, mask, bias = (
            _rows(each, item, spans[item])
            for each in (inputs.q, inputs.key_ranges, inputs.mask, inputs.bias)
        )
        own = Inputs(
            q.to(lse.dtype),
            k,
            v,
            None if bias is None else bias[..., : len(row)],
            inputs.sinks,
            _own(inputs.query_offsets, item, 0),
            ranges,
            None if mask is None else mask[..., : len(row)],
            _own(inputs.alibi_slopes, item, 1),
        )
        own_out, own_lse, _ = fallback.run(own, options)
        _own(out, item, 3)[:, spans[item]] = own_out
        _own(lse, item, 2)[:, spans[item]] = own_lse


def _rows(tensor: Tensor | None, item: int, span: slice) -> Any:
    """One sequence's rows of a tensor that may broadcast over them too."""
    own = _own(tensor, item, 3)
    return own if own is None or (own.shape[1] == 1 and span.start != span.stop) else own[:, span]


def _own(tensor: Tensor | None, item: int, inner_axes: int) -> Any:
    """One sequence's part of a tensor that may broadcast."""
    if tensor is None:
        return None
    tensor = tensor.reshape(*[1] * (inner_axes + 1 - tensor.dim()), *tensor.shape)
    return tensor[item % len(tensor)]


def _slots(
    inputs: CachedInputs, options: Options, item: int, length: int, span: slice
) -> tuple[Tensor, Tensor]:
    """Each key's indices on the cache's first and third axes. The first is -1 if it is not read."""
    table, size = _own(inputs.page_table, item, 1), inputs.k_cache.shape[2]
    appended = 0 if inputs.k is None else inputs.k[..., span, :].shape[-2]
    key = torch.arange(length + appended, device=inputs.q.device)
    if table is None:
        return torch.full_like(key, item % len(inputs.k_cache)), key

    queries = inputs.q[..., span, :].shape[-2]
    first = len(key) - queries if options.query_offset is None else options.query_offset
    if inputs.query_offsets is not None:
        first = int(_own(inputs.query_offsets, item, 0))
    right = 0 if options.causal else options.window_right
    begin = 0 if options.window_left is None else min(max(first - options.window_left, 0), len(key))
    end = len(key) if right is None else min(max(first + queries + right, 0), len(key))
    used = (key >= length) | (key >= begin) & (key < end)
    pages = table[key // max(size, 1)].long()
    return pages.masked_fill(~used, -1), key % max(size, 1)
