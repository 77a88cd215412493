"""The functions of flash-attn 2. Tensors are `[B, L, H, D]`, or `[tokens, H, D]` if packed.

As there, causal masks and windows align the last query with the last key, and a side of
`window_size` below 0 is unbounded. With `return_attn_probs` a function returns its result, the LSE
and, if there is dropout, unnormalised weights `[B, H, L, S]` with the dropped ones negated.
"""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_axes, check_tensors, real
from attentile._attention.dense import attention
from attentile._attention.packed import attention_varlen
from attentile._errors import ArgumentError
from attentile.compat._flash.arguments import (
    BATCHED,
    PACKED,
    Window,
    check_integers,
    heads_first,
    is_batch_invariant,
    score_options,
    unstacked,
    whole_number,
)
from attentile.compat._flash.cache import key_ranges, read_cache
from attentile.compat._flash.rotary import Rotary
from attentile.compat._flash.sequences import Sequences


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Returns `[B, L, Hq, Dv]`. The LSE is `[B, Hq, L]`."""
    name = "flash_attn_func"
    options = score_options(name, softmax_scale, causal, window_size, softcap)
    options |= {"alibi_slopes": alibi_slopes, "deterministic": deterministic or None}
    inputs = heads_first(name, q=q, k=k, v=v)
    if return_attn_probs:
        return _with_weights(inputs, real(name, "dropout_p", dropout_p), options)
    return attention(*inputs, dropout_p=dropout_p, **options).transpose(1, 2)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[B, L, 3, H, D]`, which is read in place."""
    q, k, v = unstacked("flash_attn_qkvpacked_func", "qkv", qkv, 3, BATCHED)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with the keys and values in `[B, S, 2, Hkv, D]`."""
    k, v = unstacked("flash_attn_kvpacked_func", "kv", kv, 2, BATCHED)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Returns `[tokens, Hq, Dv]`. The LSE is `[Hq, tokens]`.

    With a `block_table`, `k` and `v` are caches `[pages, page_size, Hkv, D]`, and `cu_seqlens_k`
    gives only the lengths. A backward pass then raises.
    """
    name = "flash_attn_varlen_func"
    options = score_options(name, softmax_scale, causal, window_size, softcap)
    options |= {"alibi_slopes": alibi_slopes, "deterministic": deterministic or None}
    dropout_p = real(name, "dropout_p", dropout_p)
    if block_table is None and not (dropout_p and return_attn_probs):
        options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
        options |= {"dropout_p": dropout_p, "return_lse": return_attn_probs}
        result = attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
        return (*result, None) if return_attn_probs else result

    check_axes(name, PACKED, q=q)
    check_tensors(name, ["cu_seqlens_q", "cu_seqlens_k"], [cu_seqlens_q, cu_seqlens_k], required=2)
    check_integers(name, "cu_seqlens_q", cu_seqlens_q, "batch + 1")
    check_integers(name, "cu_seqlens_k", cu_seqlens_k, len(cu_seqlens_q))
    longest = whole_number(name, "max_seqlen_q", max_seqlen_q)
    if block_table is not None:
        if dropout_p:
            raise ArgumentError(f"{name}: dropout_p is {dropout_p}; expected 0 with a block_table")
        check_axes(name, ("pages", "page_size", *PACKED[1:]), k=k, v=v)
        lengths, table = cu_seqlens_k.diff(), ("block_table", block_table)
        cache = read_cache(name, len(lengths), k, v, lengths, None, table, appends=False)
        options |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": longest}
        out, lse = cache.attend(q, return_lse=return_attn_probs, **options)
        return (out, lse, None) if return_attn_probs else out

    # The weights have the shape of a padded batch, so that is what runs.
    check_axes(name, PACKED, k=k, v=v)
    queries = Sequences(name, "cu_seqlens_q", cu_seqlens_q, len(q))
    keys = Sequences(name, "cu_seqlens_k", cu_seqlens_k, len(k))
    most_keys = whole_number(name, "max_seqlen_k", max_seqlen_k)
    padded = queries.padded(q, longest), keys.padded(k, most_keys), keys.padded(v, most_keys)
    is_real = torch.arange(longest, device=q.device) < queries.lengths[:, None]
    end = keys.lengths[:, None] * is_real
    options["key_ranges"] = key_ranges(torch.zeros_like(end), end)
    options["query_offset"] = (keys.lengths - queries.lengths).int()
    out, lse, weights = _with_weights([x.transpose(1, 2) for x in padded], dropout_p, options)
    return *queries.packed(out, lse), weights


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `[tokens, 3, H, D]`, which is read in place."""
    q, k, v = unstacked("flash_attn_varlen_qkvpacked_func", "qkv", qkv, 3, PACKED)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, return_attn_probs
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with the keys and values in `[tokens, 2, Hkv, D]`."""
    k, v = unstacked("flash_attn_varlen_kvpacked_func", "kv", kv, 2, PACKED)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, return_attn_probs
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to `[B or pages, tokens, Hkv, D]` caches in place, then attends.

    The rotary tables turn `q` and `k`. A `num_splits` above 0 means `batch_invariant`.
    """
    name = "flash_attn_with_kvcache"
    options = score_options(name, softmax_scale, causal, window_size, softcap)
    appends = k is not None or v is not None
    check_axes(name, BATCHED, q=q, **({"k": k, "v": v} if appends else {}))
    table = ("block_table", block_table)
    cache = read_cache(
        name, len(q), k_cache, v_cache, cache_seqlens, cache_batch_idx, table, appends
    )
    if rotary_cos is not None or rotary_sin is not None:
        rotary = Rotary(name, rotary_cos, rotary_sin, rotary_interleaved, cache.lengths, k)
        assert k is not None
        q = rotary.apply(q, advances=options["causal"] or options["window"] != (None, None))
        k = rotary.apply(k)
    if cache_leftpad is not None:
        check_integers(name, "cache_leftpad", cache_leftpad, len(q))
        options["key_ranges"] = key_ranges(cache_leftpad[:, None])
    options |= {"alibi_slopes": alibi_slopes, "return_lse": return_softmax_lse}
    out, lse = cache.attend(
        q, k, v, batch_invariant=is_batch_invariant(name, num_splits), **options
    )
    return (out, lse) if return_softmax_lse else out


def _with_weights(
    inputs: list[Tensor], dropout_p: float, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor | None]:
    out, lse, *after = attention(
        *inputs, dropout_p=dropout_p, return_lse=True, return_weights=bool(dropout_p), **options
    )
    if not after:  # flash-attn then returns no weights either, and callers want just the LSE
        return out.transpose(1, 2), lse, None
    with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
        q, k, v = (each.to(lse.dtype) for each in inputs)
        slopes = options["alibi_slopes"]
        options = options | {"alibi_slopes": None if slopes is None else slopes.to(lse.dtype)}
        weights = _unnormalised(attention(q, k, v, return_weights=True, **options)[1], q.shape[-1])
        weights = torch.where(after[0] == 0, -weights, weights).to(out.dtype)
    return out.transpose(1, 2), lse, weights


def _unnormalised(weights: Tensor, features: int) -> Tensor:
    """flash-attn walks back through blocks of keys, and divides by the largest weight so far."""
    keys, size = weights.shape[-1], 128 if features <= 32 else 32 if 96 < features <= 128 else 64
    blocks = torch.nn.functional.pad(weights, (0, size - keys % size)).unflatten(-1, (-1, size))
    largest = blocks.amax(-1).flip(-1).cummax(-1).values.flip(-1)[..., None]
    scaled: Tensor = blocks / largest.masked_fill(largest == 0, 1)
    return scaled.flatten(-2)[..., :keys]
