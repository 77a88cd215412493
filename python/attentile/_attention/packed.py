"""attentile.attention_varlen."""

from typing import Any

from torch import Tensor

from attentile._arguments import check_tensors
from attentile._attention.arguments import (
    DROPOUT_P,
    RETURN_LSE,
    draw_seed,
    length_limit,
    read_options,
)
from attentile._attention.operations import PACKED
from attentile._errors import ArgumentError

_NAME = "attention_varlen"
_REFUSED = ("mask", "bias", "key_ranges", "return_weights")


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **options: Any,
) -> Any:
    """Attention within each of B sequences that lie one after another, without padding.

    Args:
        q: `[queries, Hq, D]`, with any strides.
        k: `[keys, Hk, D]`.
        v: `[keys, Hv, Dv]`.
        cu_seqlens_q: int32 or int64 `[B + 1]`. Sequence b has the queries from entry b up to entry
            b + 1. Tokens outside every sequence give zeros, and their values never matter.
        cu_seqlens_k: likewise for the keys. For self-attention pass the same tensor twice.
        max_seqlen_q: no sequence has more queries than this. It is optional, and checked.
        max_seqlen_k: likewise.
        **options: those of `attention`, with each sequence's own L and S; but no `mask`, `bias`,
            `key_ranges` or `return_weights`.

    Returns:
        `out`, `[queries, Hq, Dv]`; with `return_lse`, also `lse`, `[Hq, queries]`.
    """
    for name in _REFUSED:
        value = options.pop(name, None)
        if value is not None and value is not False:
            raise ArgumentError(
                f"{_NAME}: {name} is given; packed sequences take none of {', '.join(_REFUSED)}"
            )
    sinks, slopes = options.pop("sinks", None), options.pop("alibi_slopes", None)
    if cu_seqlens_k is None:  # to the operator, that means the same as cu_seqlens_q
        check_tensors(_NAME, ["cu_seqlens_k"], [None], required=1)
    offsets, shared = read_options(_NAME, **options)
    seed = draw_seed(q) if shared[DROPOUT_P] else None
    key_offsets = None if cu_seqlens_k is cu_seqlens_q else cu_seqlens_k
    results = PACKED(
        (q, k, v, None, sinks, offsets, None, None, slopes, seed, cu_seqlens_q, key_offsets),
        (
            *shared,
            length_limit(_NAME, "max_seqlen_q", max_seqlen_q),
            length_limit(_NAME, "max_seqlen_k", max_seqlen_k),
        ),
    )
    return results[:2] if shared[RETURN_LSE] else results[0]
