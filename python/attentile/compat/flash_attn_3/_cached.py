"""FlashAttention-3's functions for a cache."""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_axes, check_tensors
from attentile._errors import ArgumentError, ArgumentTypeError
from attentile.compat._flash.arguments import (
    BATCHED,
    PACKED,
    Window,
    check_integers,
    score_options,
    whole_number,
)
from attentile.compat._flash.cache import Cache, key_ranges, read_cache
from attentile.compat._flash.rotary import Rotary
from attentile.compat._flash.sequences import Sequences
from attentile.compat.flash_attn_3._arguments import (
    FP8,
    Descales,
    check_qv,
    chunk_bounds,
    read_chunk,
    read_tuning,
    widened,
)

_NAME = "flash_attn_with_kvcache"


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to `[B or pages, tokens, Hkv, D]` caches in place, then attends.

    `q` is packed if `cu_seqlens_q` is given, and `k` and `v` are if `cu_seqlens_k_new` is. With
    `return_softmax_lse` it returns the result, the LSE and two empty tensors, which stand for
    FlashAttention-3's partial results. The kernels need no `scheduler_metadata` or `pack_gqa`.
    """
    options = score_options(_NAME, softmax_scale, causal, window_size, softcap)
    options |= read_tuning(_NAME, num_splits, sm_margin) | {"return_lse": return_softmax_lse}
    chunk = read_chunk(_NAME, attention_chunk)
    check_axes(_NAME, BATCHED if cu_seqlens_q is None else PACKED, q=q)
    check_integers(_NAME, "cu_seqlens_q", cu_seqlens_q, "batch + 1")
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    appends, table = k is not None or v is not None, ("page_table", page_table)
    cache = read_cache(
        _NAME, batch, k_cache, v_cache, cache_seqlens, cache_batch_idx, table, appends
    )
    _check_new_tokens(k, v, cu_seqlens_k_new, cache)
    check_qv(_NAME, qv, q, cache.v)
    check_integers(_NAME, "cache_leftpad", cache_leftpad, batch)
    check_integers(_NAME, "rotary_seqlens", rotary_seqlens, batch)
    longest = None if max_seqlen_q is None else whole_number(_NAME, "max_seqlen_q", max_seqlen_q)
    descales = Descales(_NAME, batch, cache.k.shape[1], q_descale, k_descale, v_descale)
    # The kernel would divide new tokens by its scales, and these are already in the cache's units.
    appends_apart = descales.any() or cu_seqlens_k_new is not cu_seqlens_q
    if cache.k.dtype == FP8 and qv is None:
        options |= descales.take_for_cache()

    rotates = rotary_cos is not None or rotary_sin is not None
    ranged = bool(chunk) or cache_leftpad is not None
    queries = None
    if cu_seqlens_q is not None and (rotates or ranged or descales.any()):
        queries = Sequences(_NAME, "cu_seqlens_q", cu_seqlens_q, len(q))
    q = widened(q)
    k, v, qv = (widened(each, q.dtype) for each in (k, v, qv))
    if rotates:
        starts = cache.lengths if rotary_seqlens is None else rotary_seqlens
        rotary = Rotary(_NAME, rotary_cos, rotary_sin, rotary_interleaved, starts, k)
        assert k is not None
        ordered = options["causal"] or options["window"] != (None, None) or bool(chunk)
        q = rotary.apply(q, queries, advances=ordered)
        new = cu_seqlens_k_new
        k = rotary.apply(
            k, None if new is None else Sequences(_NAME, "cu_seqlens_k_new", new, len(k))
        )
    q = descales.queries(q, qv, queries)

    if k is not None and (appends_apart or ranged or qv is not None):
        cache, k, v = _appended(cache, k, v, cu_seqlens_k_new), None, None
    if qv is not None:
        cache = _with_values_in_keys(cache)
    if ranged:
        out, lse = _attend_in_ranges(cache, q, queries, longest, cache_leftpad, chunk, options)
    else:
        if cu_seqlens_q is not None:
            options |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": longest}
        out, lse = cache.attend(q, k, v, **options)
    out = descales.result(out, queries)
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor, because attentile's kernels share out their work as they run."""
    check_tensors("get_scheduler_metadata", ["cache_seqlens"], [cache_seqlens], required=1)
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _check_new_tokens(k: Any, v: Any, offsets: Tensor | None, cache: Cache) -> None:
    if k is None and v is None:
        if offsets is not None:
            raise ArgumentError(f"{_NAME}: cu_seqlens_k_new is given, so k and v must be too")
        return
    check_integers(_NAME, "cu_seqlens_k_new", offsets, len(cache.lengths) + 1)
    check_axes(_NAME, BATCHED if offsets is None else PACKED, k=k, v=v)
    for name, new, stored in (("k", k, cache.k), ("v", v, cache.v)):
        if stored.dtype == FP8 and new.dtype != FP8:
            raise ArgumentTypeError(f"{_NAME}: {name} has type {new.dtype}; expected {FP8}")


def _appended(cache: Cache, k: Tensor, v: Tensor | None, offsets: Tensor | None) -> Cache:
    """Only a call that attends can append, so each new key attends to itself, which is cheap."""
    cache.attend(k, k, v, cu_seqlens_q=offsets, window=(0, 0))
    grown = cache.lengths + (k.shape[1] if offsets is None else offsets.diff())
    return cache._replace(lengths=torch.where(cache.lengths < 0, -1, grown))


def _with_values_in_keys(cache: Cache) -> Cache:
    """As latent attention takes them. It is a copy, unless each key follows its value in memory."""
    k, v, features = cache.k, cache.v, cache.v.shape[-1]
    adjacent = (
        not torch.compiler.is_compiling()
        and (k.shape[:-1], k.stride(), k.stride(-1)) == (v.shape[:-1], v.stride(), 1)
        and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
        and k.storage_offset() == v.storage_offset() + features
    )
    shape = (*k.shape[:-1], features + k.shape[-1])
    joined = v.as_strided(shape, v.stride()) if adjacent else torch.cat([v, k], dim=-1)
    return cache._replace(k=joined, v=joined[..., :features])


def _attend_in_ranges(
    cache: Cache,
    q: Tensor,
    queries: Sequences | None,
    longest: int | None,
    leftpad: Tensor | None,
    chunk: int,
    options: dict[str, Any],
) -> tuple[Tensor, Any]:
    """Packed queries take no key ranges, so they are padded."""
    if queries is None:
        offset = cache.lengths - q.shape[1]
    else:
        q = queries.padded(q, len(q) if longest is None else longest)
        offset = cache.lengths - queries.lengths
        options = options | {"query_offset": offset.int(), "return_lse": True}
    first, end = (torch.zeros_like(offset) if leftpad is None else leftpad)[:, None], None
    if chunk:  # chunks are counted from the end of the padding
        position = offset[:, None] - first + torch.arange(q.shape[1], device=q.device)
        start, stop = chunk_bounds(position, chunk)
        first, end = first + start.clamp(min=0), first + stop
    out, lse = cache.attend(q, key_ranges=key_ranges(first, end), **options)
    return (out, lse) if queries is None else queries.packed(out, lse)
