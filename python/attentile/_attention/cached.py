"""attentile.attention_with_cache."""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import (
    autocast,
    autocast_unless_float32,
    check_tensors,
    outside_graphs,
    real,
)
from attentile._attention import cached_fallback, plain
from attentile._attention.arguments import (
    DROPOUT_P,
    RETURN_LSE,
    RETURN_WEIGHTS,
    CachedInputs,
    length_limit,
    read_options,
)
from attentile._attention.axes import cached_axes, fold_cached
from attentile._errors import ArgumentError
from attentile._explain import current_report
from attentile._layout import Spec, dense, dense_like, wide_type
from attentile._native.no_derivative import needing_gradients, without_derivative
from attentile._native.operation import Operation
from attentile._native.operator import Options, Tensors

_NAME = "attention_with_cache"
_TENSOR_OPTIONS = ("key_ranges", "mask", "bias", "alibi_slopes", "sinks")
_BIAS, _K = _TENSOR_OPTIONS.index("bias"), CachedInputs._fields.index("k")


def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_lengths: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    causal: bool = True,
    batch_invariant: bool = False,
    **options: Any,
) -> Any:
    """Appends `k` and `v` to each sequence's cache, if they are given, and attends to the cache.

    Lengths and pages are read on the device, so one CUDA graph serves every step. Nothing past a
    sequence's length affects the results. A backward pass through them raises.

    Args:
        q: `[B, Hq, L, D]`, with any strides. The last query sits at the sequence's last key.
        k_cache: `[B, Hk, capacity, D]`; with a `page_table`, `[pages, Hk, page_size, D]`.
        v_cache: likewise, with Hv heads and Dv features. It may be `k_cache[..., :Dv]`.
        cache_lengths: int32 or int64 `[B]`, the tokens before the append. It is not modified.
        k: `[B, Hk, N, D]`, written to the cache from each sequence's length on.
        v: `[B, Hv, N, Dv]`. Leave it out if `v_cache` is a view of `k_cache`.
        page_table: int32 or int64 `[B, max_pages]`. Entries that the call does not need may hold
            anything.
        cu_seqlens_q: int32 or int64 `[B + 1]`. Sequence b has the tokens from entry b up to entry
            b + 1 of `q`, `k` and `v`, which are then `[tokens, heads, features]`. Tokens outside
            every sequence give zeros and append nothing.
        max_seqlen_q: no sequence has more packed queries than this. It is optional, and checked.
        k_scale: for `float8_e4m3fn` caches, a number or float32 `[Hk]`; the default is 1. A stored
            number times it is the key. Appending divides by it, rounds and saturates.
        v_scale: likewise for the values.
        causal: as in `attention`.
        batch_invariant: gives each sequence's results the same bits alone and in any batch.
        **options: those of `attention`, with S each sequence's length after the append; but no
            `dropout_p` or `return_weights`. The last axis of `mask` and `bias` is the capacity.

    Returns:
        `out`, `[B, Hq, L, Dv]` in q's memory order; with `return_lse`, also `lse`, `[B, Hq, L]`.
        For packed queries they are `[tokens, Hq, Dv]` and `[Hq, tokens]`.
    """
    given = (q, k_cache, v_cache, cache_lengths, k, v, page_table, cu_seqlens_q)
    longest = 0 if max_seqlen_q is None else length_limit(_NAME, "max_seqlen_q", max_seqlen_q)
    results: Any = None
    scale = options.get("scale")
    if (
        (not options or (len(options) == 1 and type(scale) is float))
        and k_scale is v_scale is None
        and not batch_invariant
    ):
        results = plain.try_with_cache(given, scale, bool(causal), longest)
    if results is None:
        options |= {"causal": causal, "batch_invariant": batch_invariant}
        results = _run(given, longest, {"k_scale": k_scale, "v_scale": v_scale}, options)
    if k is not None and not torch.compiler.is_compiling() and current_report() is None:
        # So that autograd notices if it has saved a cache for some other backward pass.
        torch.autograd.graph.increment_version((k_cache, v_cache))
    return results


def _run(given: Tensors, longest: int, scales: dict[str, Any], options: dict[str, Any]) -> Any:
    others = [options.pop(name, None) for name in _TENSOR_OPTIONS]
    if others[_BIAS] is not None:  # a CausalBias would pass for a tensor
        check_tensors(_NAME, ["bias"], [others[_BIAS]], required=0)
    offsets, checked = read_options(_NAME, **options)
    if checked[DROPOUT_P] != 0:
        raise ArgumentError(
            f"{_NAME}: dropout_p is {checked[DROPOUT_P]}; expected 0, as nothing is trained here"
        )
    if checked[RETURN_WEIGHTS]:
        raise ArgumentError(f"{_NAME}: return_weights is given; only attention returns weights")

    checked = (*checked, longest)
    for name, scale in scales.items():
        # A tensor is read on the device, unless it is one number that the host has anyway.
        stays = isinstance(scale, Tensor) and (scale.dim() > 0 or not scale.is_cpu)
        others.append(scale if stays else None)
        checked = (*checked, None if stays or scale is None else real(_NAME, name, scale))
    tensors = (*given, offsets, *others)
    operation = _READING if given[_K] is None else _APPENDING
    if sources := needing_gradients(tensors):
        with torch.no_grad():
            results = operation(tensors, checked)[: 1 + checked[RETURN_LSE]]
        results = tuple([without_derivative(_NAME, each, sources) for each in results])
    else:
        results = operation(tensors, checked)
    return results if checked[RETURN_LSE] else results[0]


def _layouts(tensors: Tensors, options: Options) -> list[Spec | None]:
    inputs = CachedInputs(*tensors)
    q, owner = inputs.q, inputs.k_cache if inputs.page_table is None else inputs.page_table
    packed = inputs.cu_seqlens_q is not None
    rows = (
        q.shape[:2] if packed else [*(owner if q.shape[:1] == (1,) else q).shape[:1], *q.shape[1:3]]
    )
    return [
        dense_like(q, [*rows, *inputs.v_cache.shape[-1:]]),
        dense(rows[::-1] if packed else rows, wide_type(q.dtype)) if options[RETURN_LSE] else None,
    ]


def _formula(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    inputs = CachedInputs(*tensors)
    layout: Any = _layouts(tensors, options)[0]
    out = layout.empty(inputs.q)
    rows = out.shape[:-1] if inputs.cu_seqlens_q is None else out.shape[1::-1]
    lse = out.new_empty(rows, dtype=wide_type(out.dtype))
    if not out.is_meta:
        _check_values(inputs, options)
        cached_fallback.run(inputs, options, out, lse)
    return out, lse


@outside_graphs
def _check_values(inputs: CachedInputs, options: Options) -> None:
    """The library reports bad ones as it runs the call on the CPU, without any feature."""
    if (
        inputs.k is not None
        and inputs.v is None
        and inputs.k_cache.data_ptr() != inputs.v_cache.data_ptr()
    ):
        raise ArgumentError(
            f"{_NAME}: k is given and v is not; expected v_cache to be k_cache[..., :Dv]"
        )

    def outline(x: Any) -> Any:
        return None if x is None else torch.empty((*x.shape[:-1], 0), dtype=x.dtype, device="cpu")

    read = ("cache_lengths", "page_table", "cu_seqlens_q", "query_offsets", "k_scale", "v_scale")
    on_host: dict[str, Any] = {
        name: x.cpu() for name in read if (x := getattr(inputs, name)) is not None
    }
    on_host |= {name: outline(getattr(inputs, name)) for name in ("k_cache", "v_cache", "k", "v")}
    checked = CachedInputs(outline(inputs.q[:, :0]), **on_host)
    (_READING if inputs.k is None else _APPENDING).run(checked, options)


def _cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """A cache cannot be cast, so its type stands for autocast's, unless it is float8."""
    q, k_cache, v_cache, lengths, k, v, *others = tensors
    if k_cache.dtype != torch.float8_e4m3fn:
        dtype = k_cache.dtype
    q, k, v = (autocast(each, dtype) for each in (q, k, v))
    others = [autocast_unless_float32(each, dtype) for each in others]
    return q, k_cache, v_cache, lengths, k, v, *others


_READING, _APPENDING = (
    Operation(
        name,
        _layouts,
        formula=_formula,
        cast=_cast,
        axes=cached_axes,
        fold=fold_cached,
        label=_NAME,
    )
    for name in (_NAME, f"{_NAME}_appending")
)
