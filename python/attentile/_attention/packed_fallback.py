"""Packed sequences in PyTorch's own operators, one sequence at a time."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from attentile._attention import fallback
from attentile._attention.arguments import Inputs
from attentile._errors import ArgumentError
from attentile._layout import wide_type


def run(tensors: Sequence[Any], options: Sequence[Any]) -> tuple[Tensor, Tensor, None]:
    inputs, (query_offsets, key_offsets) = Inputs(*tensors[:-2]), tensors[-2:]
    *dense_options, max_seqlen_q, max_seqlen_k = options
    q, k, v = inputs[:3]
    query_spans = _spans("q", query_offsets, len(q), max_seqlen_q)
    key_spans = _spans(
        "k", query_offsets if key_offsets is None else key_offsets, len(k), max_seqlen_k
    )
    count = len(query_spans)
    offsets, slopes = inputs.query_offsets, inputs.alibi_slopes

    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    lse = q.new_full((q.shape[1], len(q)), -math.inf, dtype=wide_type(q.dtype))
    for index, (queries, keys) in enumerate(zip(query_spans, key_spans, strict=True)):
        own = Inputs(
            q[queries].transpose(0, 1),
            k[keys].transpose(0, 1),
            v[keys].transpose(0, 1),
            sinks=inputs.sinks,
            query_offsets=None if offsets is None else offsets.expand(count)[index],
            alibi_slopes=None if slopes is None else slopes.expand(count, q.shape[1])[index],
        )
        own_out, lse[:, queries], _ = fallback.run(own, dense_options)
        out[queries] = own_out.transpose(0, 1)
    return out, lse, None


def _spans(side: str, offsets: Tensor, tokens: int, longest: int) -> list[slice]:
    if offsets.is_meta:  # only the shapes matter
        return [slice(0 if index else tokens) for index in range(len(offsets) - 1)]
    spans = [slice(begin, end) for begin, end in pairwise(offsets.tolist())]
    limit = longest or tokens
    for index, span in enumerate(spans):
        if not 0 <= span.start <= span.stop <= min(tokens, span.start + limit):
            raise ArgumentError(
                f"attention_varlen: cu_seqlens_{side} gives sequence {index} the tokens "
                f"{span.start} to {span.stop}; expected at most {limit} of the {tokens} in {side}"
            )
    return spans
