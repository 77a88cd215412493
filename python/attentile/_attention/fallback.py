"""Attention in PyTorch's own operators, for float64 on a GPU and for other kinds of device."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._attention.arguments import Inputs, Options
from attentile._layout import batch_and_heads, broadcast_shape, wide_type


def run(tensors: Sequence[Any], given: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns out, lse and weights."""
    inputs, options = Inputs(*tensors), Options(*given)
    q, k, v = (each if each.dim() > 2 else each[None] for each in (inputs.q, inputs.k, inputs.v))
    wide = wide_type(q.dtype)
    device = q.device.type
    with contextlib.nullcontext() if device == "meta" else torch.autocast(device, enabled=False):
        batch = broadcast_shape(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        scores = _grouped_product(q.to(wide).expand(*batch, -1, -1, -1), k.to(wide).mT)
        scale = 1 / math.sqrt(max(q.shape[-1], 1)) if options.scale is None else options.scale
        weights, lse = _softmax(_logits(scores * scale, inputs, options), inputs.sinks)
        weights = torch.nn.functional.dropout(weights, options.dropout_p)
        out = _grouped_product(weights, v.to(wide))
    rows = [*batch_and_heads(inputs.q, inputs.k, inputs.v), q.shape[-2]]
    return (
        out.to(q.dtype).reshape(*rows, v.shape[-1]),
        lse.reshape(rows),
        weights.to(q.dtype).reshape(*rows, k.shape[-2]) if options.return_weights else None,
    )


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, where each head of `right` serves a group of the heads of `left`."""
    heads, groups, rows = left.shape[-3], right.shape[-3], left.shape[-2]
    stacked = left.reshape(*left.shape[:-3], groups, heads // max(groups, 1) * rows, left.shape[-1])
    product = stacked @ right
    return product.reshape(*product.shape[:-3], heads, rows, product.shape[-1])


def _logits(scores: Tensor, inputs: Inputs, options: Options) -> Tensor:
    queries, keys = scores.shape[-2:]
    key = torch.arange(keys, device=scores.device)
    position = torch.arange(queries, device=scores.device)[:, None]
    if inputs.query_offsets is not None:
        position = position + inputs.query_offsets[..., None, None, None]
    else:
        position += keys - queries if options.query_offset is None else options.query_offset
    ahead = key - position

    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if inputs.bias is not None:
        scores = scores + inputs.bias
    if inputs.alibi_slopes is not None:
        slopes = inputs.alibi_slopes.to(scores.dtype)
        scores = scores - slopes[..., None, None] * ahead.abs()

    conditions = [] if inputs.mask is None else [inputs.mask]
    if options.causal:
        conditions.append(ahead <= 0)
    if options.window_left is not None:
        conditions.append(ahead >= -options.window_left)
    if options.window_right is not None:
        conditions.append(ahead <= options.window_right)
    if inputs.key_ranges is not None:
        conditions += key >= inputs.key_ranges[..., :1], key < inputs.key_ranges[..., 1:]
    for visible in conditions:
        scores = torch.where(visible, scores, -math.inf)
    return scores


def _softmax(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights and the LSE. A row of nothing but -inf gives zeros, and no NaN in a gradient."""
    sink = logits.new_full((), -math.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat([logits, sink.to(logits.dtype).expand(*logits.shape[:-1], 1)], dim=-1)
    empty = (logits == -math.inf).all(dim=-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(dim=-1, keepdim=True).masked_fill(empty, -math.inf)
    return logits.softmax(dim=-1).masked_fill(empty, 0)[..., :-1], lse.squeeze(-1)
