"""Tangents and second derivatives of packed sequences, as a dense call with key ranges."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attentile._attention import second as dense_second
from attentile._attention import tangent as dense_tangent
from attentile._attention.arguments import Inputs, Options
from attentile._errors import UnsupportedError
from attentile._native.operator import Tensors


def tangents(saved: Tensors, options: Sequence[Any], moved: Tensors) -> list[Tensor | None]:
    return _swapped(dense_tangent.tangents(*_as_dense(saved, options), _swapped(moved, 3)), 1)


def second(
    saved: Tensors, options: Sequence[Any], needed: Sequence[bool], given: Tensors, moved: Tensors
) -> tuple[list[Tensor | None], list[Tensor | None] | None]:
    gradients, results = dense_second.second(
        *_as_dense(saved, options), needed, _swapped(given, 1), _swapped(moved, 3)
    )
    return _swapped(gradients, 3), results and _swapped(results, 1)


def _swapped(tensors: Tensors, count: int) -> list[Any]:
    """Swaps the tokens and the heads of the first so many."""
    return [x.transpose(0, 1) if i < count and x is not None else x for i, x in enumerate(tensors)]


def _as_dense(saved: Tensors, given: Sequence[Any]) -> tuple[Tensors, Options]:
    *tensors, query_starts, key_starts, out, row_stats = saved
    *shared, longest, _ = given
    inputs, options = Inputs(*_swapped(tensors, 3)), Options(*shared)
    # A query's position is then its index, as in a dense call.
    aligned = key_starts is None and options.query_offset is None and inputs.query_offsets is None
    if options.dropout_p:
        _refuse("dropout_p")
    if inputs.alibi_slopes is not None and not (aligned and inputs.alibi_slopes.dim() == 1):
        _refuse("alibi_slopes for each sequence, or beside a query_offset or separate cu_seqlens_k")
    ranges = _key_ranges(
        inputs, options, query_starts, query_starts if key_starts is None else key_starts
    )
    # The ranges say it all, but a band lets the second derivative skip blocks.
    left = right = None
    if key_starts is None:
        left = right = longest or None
        if options.causal and aligned:
            right = 0
    return (
        (*inputs._replace(query_offsets=None, key_ranges=ranges), out.transpose(0, 1), row_stats),
        options._replace(causal=False, query_offset=0, window_left=left, window_right=right),
    )


def _refuse(cause: str) -> NoReturn:
    raise UnsupportedError(
        "attention_varlen: forward-mode derivatives and second derivatives are not supported "
        f"with {cause}"
    )


def _key_ranges(
    inputs: Inputs, options: Options, query_starts: Tensor, key_starts: Tensor
) -> Tensor:
    tokens = torch.arange(inputs.q.shape[-2], device=inputs.q.device)
    query_starts, key_starts = query_starts.long().contiguous(), key_starts.long()
    # Both ends of a token outside every sequence are the same offset, which leaves it no key.
    after = torch.searchsorted(query_starts, tokens, right=True)
    own, after = (after - 1).clamp(min=0), after.clamp(max=len(query_starts) - 1)
    low, high = key_starts[own], key_starts[after]
    if inputs.query_offsets is not None:
        offsets = inputs.query_offsets.expand(len(query_starts) - 1)
        position = tokens - query_starts[own] + low + torch.nn.functional.pad(offsets, (0, 1))[own]
    elif options.query_offset is not None:
        position = tokens - query_starts[own] + low + options.query_offset
    else:
        position = tokens - query_starts[after] + high
    right = 0 if options.causal else options.window_right
    begin, end = low, high
    if options.window_left is not None:
        begin = (position - min(options.window_left, 1 << 60)).clamp(low, high)
    if right is not None:
        end = (position + min(right, 1 << 60) + 1).clamp(low, high)
    return torch.stack([begin, end], dim=-1).int()
