"""FlashAttention-3's functions without a cache.

`qv` adds `qv . v` to each score, and `attention_chunk` keeps each query to its own chunk of that
many keys. `pack_gqa` chooses a kernel there, which attentile does by itself.
"""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_axes, check_tensors, integer
from attentile._attention.dense import attention
from attentile._attention.merge import merge_attention
from attentile._attention.packed import attention_varlen
from attentile._errors import ArgumentError
from attentile.compat._flash.arguments import (
    BATCHED,
    PACKED,
    Window,
    check_integers,
    score_options,
    spoiled_unless,
    unstacked,
    whole_number,
)
from attentile.compat._flash.cache import key_ranges
from attentile.compat._flash.sequences import Sequences
from attentile.compat.flash_attn_3._arguments import (
    Descales,
    check_qv,
    chunk_bounds,
    read_chunk,
    read_tuning,
    widened,
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Takes and returns `[B, L, H, D]`; with `return_attn_probs`, also the LSE `[B, Hq, L]`."""
    name = "flash_attn_func"
    options = score_options(name, softmax_scale, causal, window_size, softcap)
    options |= read_tuning(name, num_splits, sm_margin)
    check_axes(name, BATCHED, q=q, k=k, v=v)
    descales = Descales(name, len(q), k.shape[2], q_descale, k_descale, v_descale)
    if chunk := read_chunk(name, attention_chunk):
        position = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)
        options["key_ranges"] = key_ranges(*chunk_bounds(position, chunk))
    inputs = (each.transpose(1, 2) for each in _inputs(name, q, k, v, qv, descales, None))
    results = attention(
        *inputs, deterministic=deterministic or None, return_lse=return_attn_probs, **options
    )
    out, *lse = results if return_attn_probs else [results]
    out = descales.result(out.transpose(1, 2))
    return (out, *lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[B, L, 3, H, D]`, or with `num_heads_q` on `[B, L, Hq + 2 Hkv, D]`."""
    name = "flash_attn_qkvpacked_func"
    check_tensors(name, ["qkv"], [qkv], required=1)
    if qkv.dim() == 4:
        heads = integer(name, "num_heads_q", num_heads_q)
        key_heads, odd = divmod(qkv.shape[2] - heads, 2)
        if odd or heads < 1 or key_heads < 1:
            raise ArgumentError(
                f"{name}: num_heads_q is {heads}; expected a number that leaves as many of qkv's "
                f"{qkv.shape[2]} heads to the keys as to the values"
            )
        q, k, v = qkv.split([heads, key_heads, key_heads], dim=2)
    else:
        q, k, v = unstacked(name, "qkv", qkv, 3, BATCHED)
        if num_heads_q not in (None, q.shape[2]):
            raise ArgumentError(f"{name}: num_heads_q is {num_heads_q}; expected {q.shape[2]}")
    scores = (softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size)
    others = (attention_chunk, softcap, 1, None, deterministic, sm_margin, return_attn_probs)
    return flash_attn_func(q, k, v, *scores, *others)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Takes and returns `[tokens, H, D]`; with `return_attn_probs`, also the LSE `[Hq, tokens]`.

    `seqused_q` and `seqused_k` shorten the sequences. A query past its length gives zeros.
    """
    name = "flash_attn_varlen_func"
    options = score_options(name, softmax_scale, causal, window_size, softcap)
    options |= read_tuning(name, num_splits, sm_margin)
    options |= {"deterministic": deterministic or None, "return_lse": return_attn_probs}
    chunk = read_chunk(name, attention_chunk)
    check_axes(name, PACKED, q=q, k=k, v=v)
    check_axes(name, ["batch + 1"], cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    descales = Descales(name, len(cu_seqlens_q) - 1, k.shape[1], q_descale, k_descale, v_descale)
    ranged = bool(chunk) or seqused_q is not None or seqused_k is not None
    queries = None
    if ranged or descales.any():
        queries = Sequences(name, "cu_seqlens_q", cu_seqlens_q, len(q))
    q, k, v = _inputs(name, q, k, v, qv, descales, queries)

    if ranged and queries is not None:
        # Offsets cannot say this. The key ranges of one long sequence can, and copy nothing.
        check_integers(name, "cu_seqlens_k", cu_seqlens_k, len(cu_seqlens_q))
        keys = Sequences(name, "cu_seqlens_k", cu_seqlens_k, len(k))
        q, query_counts = _used(name, "q", q, queries, seqused_q, max_seqlen_q)
        q, key_counts = _used(name, "k", q, keys, seqused_k, max_seqlen_k)
        left, right = options.pop("window")
        band = (left, 0 if options.pop("causal") else right)
        ranges = _ranges(queries, query_counts, keys.starts, key_counts, band, chunk)
        results = attention(*(x.transpose(0, 1) for x in (q, k, v)), key_ranges=ranges, **options)
        out, *lse = results if return_attn_probs else [results]
        out = out.transpose(0, 1)
    else:
        options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
        results = attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
        out, *lse = results if return_attn_probs else [results]
    out = descales.result(out, queries)
    return (out, *lse) if return_attn_probs else out


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges results `[splits, B, L, H, D]` by their LSEs `[splits, B, L, H]`, into any `out`."""
    name = "flash_attn_combine"
    check_axes(name, ("splits", *BATCHED), out_partial=out_partial)
    check_tensors(name, ["lse_partial", "out"], [lse_partial, out], required=1)
    if out is not None and out.shape != out_partial.shape[1:]:
        raise ArgumentError(
            f"{name}: out has shape {list(out.shape)}; expected {list(out_partial.shape[1:])}"
        )
    if out is not None and out_dtype not in (None, out.dtype):
        raise ArgumentError(f"{name}: out has type {out.dtype}; expected {out_dtype}")
    merged, lse = merge_attention(out_partial.unbind(), lse_partial.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse


def _inputs(
    function: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: Descales,
    queries: Sequences | None,
) -> tuple[Tensor, Tensor, Tensor]:
    check_qv(function, qv, q, v)
    q = descales.queries(widened(q), widened(qv), queries)
    k, v = widened(k, q.dtype), widened(v, q.dtype)
    return q, k if qv is None else torch.cat([v, k], dim=-1), v


def _used(
    function: str, side: str, q: Tensor, sequences: Sequences, counts: Tensor | None, longest: int
) -> tuple[Tensor, Tensor]:
    """`q` if this side's lengths are valid, and those lengths."""
    longest, room = whole_number(function, f"max_seqlen_{side}", longest), sequences.lengths
    if counts is None:
        return sequences.checked(q, longest), room
    check_integers(function, f"seqused_{side}", counts, len(room))
    valid = ((counts >= 0) & (counts <= room.clamp(max=longest))).all()
    expected = f"lengths within those of cu_seqlens_{side} and max_seqlen_{side}"
    q = spoiled_unless(valid, sequences.checked(q), f"{function}: seqused_{side}", counts, expected)
    return q, counts


def _ranges(
    queries: Sequences,
    query_counts: Tensor,
    key_starts: Tensor,
    key_counts: Tensor,
    band: tuple[int | None, int | None],
    chunk: int,
) -> Tensor:
    used, start, end = map(queries.spread, (query_counts, key_starts, key_counts))
    position, first = queries.position + end - used, torch.zeros_like(start)
    if band[0] is not None:
        first = first.maximum(position - band[0])
    if band[1] is not None:
        end = end.minimum(position + band[1] + 1)
    if chunk:
        bounds = chunk_bounds(position, chunk)
        first, end = first.maximum(bounds[0]), end.minimum(bounds[1])
    end = torch.where(queries.inside & (queries.position < used), end, first)
    return key_ranges(start + first, start + end)
