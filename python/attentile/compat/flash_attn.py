"""The functions of flash-attn 2. Tensors are `[B, L, H, D]`, or `[tokens, H, D]` if packed.

As there, causal masks and windows align the last query with the last key, and a side of
`window_size` below 0 is unbounded.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import check_axes, check_tensors, integer, pair, real
from attentile._attention.cached import attention_with_cache
from attentile._attention.dense import attention
from attentile._attention.packed import attention_varlen
from attentile._errors import ArgumentError, ArgumentTypeError, UnsupportedError

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]

_NO_END = (1 << 31) - 1


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Returns `[B, L, Hq, Dv]`; with `return_attn_probs`, also the LSE and None."""
    name = "flash_attn_func"
    q, k, v = _heads_first(name, q=q, k=k, v=v)
    result = attention(
        q,
        k,
        v,
        **_score_options(name, softmax_scale, causal, window_size, softcap, alibi_slopes),
        **_training_options(name, dropout_p, deterministic, return_attn_probs),
    )
    if return_attn_probs:
        return result[0].transpose(1, 2), result[1], None
    return result.transpose(1, 2)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[B, L, 3, H, D]`, which is read in place."""
    name = "flash_attn_qkvpacked_func"
    check_tensors(name, ["qkv"], [qkv], required=1)
    if qkv.dim() != 5 or qkv.shape[2] != 3:
        raise ArgumentError(f"{name}: qkv has shape {list(qkv.shape)}; expected [B, L, 3, H, D]")
    q, k, v = qkv.unbind(2)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, dropout_p, *options, deterministic, return_attn_probs)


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
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Returns `[tokens, Hq, Dv]`; with `return_attn_probs`, also the LSE and None."""
    name = "flash_attn_varlen_func"
    _refuse(name, block_table=block_table)
    result = attention_varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        **_score_options(name, softmax_scale, causal, window_size, softcap, alibi_slopes),
        **_training_options(name, dropout_p, deterministic, return_attn_probs),
    )
    return (*result, None) if return_attn_probs else result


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
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to `[B or pages, tokens, Hkv, D]` caches in place, then attends.

    `rotary_interleaved` describes only the rotary tables, which are refused.
    """
    name = "flash_attn_with_kvcache"
    _refuse(name, rotary_cos=rotary_cos, rotary_sin=rotary_sin, num_splits=num_splits or None)
    q, k_cache, v_cache = _heads_first(name, q=q, k_cache=k_cache, v_cache=v_cache)
    if k is not None or v is not None:
        k, v = _heads_first(name, k=k, v=v)
        if cache_seqlens is None:
            raise ArgumentError(f"{name}: k and v are given, so cache_seqlens must be too")

    batch = q.shape[0]
    _check_table(name, "block_table", block_table, batch, ("pages",))
    _check_table(name, "cache_batch_idx", cache_batch_idx, batch)
    _check_table(name, "cache_leftpad", cache_leftpad, batch)
    if block_table is None and cache_batch_idx is None and k_cache.shape[0] > batch:
        # Its first rows serve the batch. A single sequence must not broadcast over them all.
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    ranges = None
    if cache_leftpad is not None:
        ranges = torch.nn.functional.pad(cache_leftpad[:, None, None, None], (0, 1), value=_NO_END)
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ArgumentError(f"{name}: cache_batch_idx is given; a paged cache takes none")
        # Each row of the cache is then one page.
        block_table = cache_batch_idx[:, None]
    if cache_seqlens is None:
        pages = 1 if block_table is None else block_table.shape[-1]
        cache_seqlens = pages * k_cache.shape[2]
    if not isinstance(cache_seqlens, Tensor):
        length = integer(name, "cache_seqlens", cache_seqlens)
        cache_seqlens = q.new_full((batch,), length, dtype=torch.int32)
    elif cache_seqlens.dim() == 0:
        cache_seqlens = cache_seqlens.expand(batch)

    result = attention_with_cache(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        k=k,
        v=v,
        page_table=block_table,
        key_ranges=ranges,
        return_lse=return_softmax_lse,
        **_score_options(name, softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    return (result[0].transpose(1, 2), result[1]) if return_softmax_lse else result.transpose(1, 2)


def _heads_first(function: str, **tensors: Any) -> list[Tensor]:
    check_axes(function, ("batch", "tokens", "heads", "features"), **tensors)
    return [tensor.transpose(1, 2) for tensor in tensors.values()]


def _check_table(
    function: str, name: str, table: Tensor | None, batch: int, inner_axes: Sequence[str] = ()
) -> None:
    """The library would report these under its own names, or let the batch broadcast over them."""
    check_tensors(function, [name], [table], required=0)
    if table is None:
        return
    if table.dtype != torch.int32:
        raise ArgumentTypeError(f"{function}: {name} has type {table.dtype}; expected torch.int32")
    if table.dim() != 1 + len(inner_axes) or table.shape[0] != batch:
        expected = ", ".join([str(batch), *inner_axes])
        raise ArgumentError(
            f"{function}: {name} has shape {list(table.shape)}; expected [{expected}]"
        )


def _refuse(function: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{function}: {name} is not supported")


def _score_options(
    function: str,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    slopes: Tensor | None,
) -> dict[str, Any]:
    window_size = pair(function, "window_size", window_size)
    sides = [integer(function, "a side of window_size", side) for side in window_size]
    return {
        "scale": scale,
        "causal": causal,
        "window": tuple(None if side < 0 else side for side in sides),
        "softcap": None if real(function, "softcap", softcap) <= 0 else softcap,
        "alibi_slopes": slopes,
    }


def _training_options(
    function: str, dropout_p: float, deterministic: bool, return_attn_probs: bool
) -> dict[str, Any]:
    # Without dropout flash-attn returns no probabilities either, and callers want just the LSE.
    if return_attn_probs and real(function, "dropout_p", dropout_p) > 0:
        raise UnsupportedError(f"{function}: return_attn_probs is not supported with dropout_p")
    return {
        "dropout_p": dropout_p,
        "deterministic": deterministic or None,
        "return_lse": return_attn_probs,
    }
