"""Attention over a cache in PyTorch's own operators. It reads the lengths on the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._attention import fallback
from attentile._attention.arguments import CachedInputs, Inputs, Options


def run(inputs: CachedInputs, given: Sequence[Any], out: Tensor, lse: Tensor) -> None:
    """Writes out and lse. The lengths and pages have been checked."""
    options = Options(*given)
    count = len(out)
    appended = 0 if inputs.k is None else inputs.k.shape[2]
    lengths = inputs.cache_lengths.reshape(-1).expand(count).tolist()
    slots = [_slots(inputs, options, item, length, appended) for item, length in enumerate(lengths)]
    for cache, new in ((inputs.k_cache, inputs.k), (inputs.v_cache, inputs.v)):
        for item, (outer, row) in enumerate(slots if new is not None else []):
            first = lengths[item]
            cache[outer[first:], :, row[first:]] = _own(new, item, 3).transpose(0, 1)
    for item, (outer, row) in enumerate(slots):
        gap = (outer < 0)[:, None]
        k, v = (
            cache[outer.clamp(min=0), :, row].transpose(0, 1).masked_fill(gap, 0)
            for cache in (inputs.k_cache, inputs.v_cache)
        )
        mask, bias = (_own(each, item, 3) for each in (inputs.mask, inputs.bias))
        own = Inputs(
            _own(inputs.q, item, 3),
            k,
            v,
            None if bias is None else bias[..., : len(row)],
            inputs.sinks,
            _own(inputs.query_offsets, item, 0),
            _own(inputs.key_ranges, item, 3),
            None if mask is None else mask[..., : len(row)],
            _own(inputs.alibi_slopes, item, 1),
        )
        out[item], lse[item], _ = fallback.run(own, options)


def _own(tensor: Tensor | None, item: int, inner_axes: int) -> Any:
    """One sequence's part of a tensor that may broadcast."""
    if tensor is None:
        return None
    tensor = tensor.reshape(*[1] * (inner_axes + 1 - tensor.dim()), *tensor.shape)
    return tensor[item % len(tensor)]


def _slots(
    inputs: CachedInputs, options: Options, item: int, length: int, appended: int
) -> tuple[Tensor, Tensor]:
    """Each key's indices on the cache's first and third axes. The first is -1 if it is not read."""
    table, size = _own(inputs.page_table, item, 1), inputs.k_cache.shape[2]
    key = torch.arange(length + appended, device=inputs.q.device)
    if table is None:
        return torch.full_like(key, item % len(inputs.k_cache)), key

    queries = inputs.q.shape[2]
    first = len(key) - queries if options.query_offset is None else options.query_offset
    if inputs.query_offsets is not None:
        first = int(_own(inputs.query_offsets, item, 0))
    right = 0 if options.causal else options.window_right
    begin = 0 if options.window_left is None else min(max(first - options.window_left, 0), len(key))
    end = len(key) if right is None else min(max(first + queries + right, 0), len(key))
    used = (key >= length) | (key >= begin) & (key < end)
    pages = table[key // max(size, 1)].long()
    return pages.masked_fill(~used, -1), key % max(size, 1)
