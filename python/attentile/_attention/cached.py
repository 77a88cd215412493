"""attentile.attention_with_cache."""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import autocast, autocast_unless_float32, check_tensors, outside_graphs
from attentile._attention import cached_fallback, plain
from attentile._attention.arguments import (
    DROPOUT_P,
    RETURN_LSE,
    RETURN_WEIGHTS,
    CachedInputs,
    read_options,
)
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
    causal: bool = True,
    **options: Any,
) -> Any:
    """Appends `k` and `v` to each sequence's cache, if they are given, and attends to the cache.

    Lengths and pages are read on the device, so one CUDA graph serves every step. Nothing past a
    sequence's length affects the results. A backward pass through them raises.

    Args:
        q: `[B, Hq, L, D]`, with any strides. The last query sits at the sequence's last key.
        k_cache: `[B, Hk, capacity, D]`; with a `page_table`, `[pages, Hk, page_size, D]`.
        v_cache: likewise, with Hv heads and Dv features.
        cache_lengths: int32 `[B]`, the tokens before the append. It is not modified.
        k: `[B, Hk, N, D]`, written to the cache from each sequence's length on.
        v: `[B, Hv, N, Dv]`.
        page_table: int32 `[B, max_pages]`. Entries that the call does not need may hold anything.
        causal: as in `attention`.
        **options: those of `attention`, with S each sequence's length after the append; but no
            `dropout_p` or `return_weights`. The last axis of `mask` and `bias` is the capacity.

    Returns:
        `out`, `[B, Hq, L, Dv]` in q's memory order; with `return_lse`, also `lse`, `[B, Hq, L]`.
    """
    given = (q, k_cache, v_cache, cache_lengths, k, v, page_table)
    results: Any = None
    scale = options.get("scale")
    if not options or (len(options) == 1 and type(scale) is float):
        results = plain.try_with_cache(given, scale, bool(causal))
    if results is None:
        results = _run(given, causal, options)
    if k is not None and not torch.compiler.is_compiling() and current_report() is None:
        # So that autograd notices if it has saved a cache for some other backward pass.
        torch.autograd.graph.increment_version((k_cache, v_cache))
    return results


def _run(given: Tensors, causal: bool, options: dict[str, Any]) -> Any:
    others = [options.pop(name, None) for name in _TENSOR_OPTIONS]
    if others[_BIAS] is not None:  # a CausalBias would pass for a tensor
        check_tensors(_NAME, ["bias"], [others[_BIAS]], required=0)
    offsets, checked = read_options(_NAME, causal=causal, **options)
    if checked[DROPOUT_P] != 0:
        raise ArgumentError(
            f"{_NAME}: dropout_p is {checked[DROPOUT_P]}; expected 0, as nothing is trained here"
        )
    if checked[RETURN_WEIGHTS]:
        raise ArgumentError(f"{_NAME}: return_weights is given; only attention returns weights")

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
    rows = [*(owner if q.shape[:1] == (1,) else q).shape[:1], *q.shape[1:3]]
    return [
        dense_like(q, [*rows, *inputs.v_cache.shape[-1:]]),
        dense(rows, wide_type(q.dtype)) if options[RETURN_LSE] else None,
    ]


def _formula(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    layout: Any = _layouts(tensors, options)[0]
    out = layout.empty(tensors[0])
    lse = out.new_empty(out.shape[:-1], dtype=wide_type(out.dtype))
    if not out.is_meta:
        _check_lengths_and_pages(CachedInputs(*tensors), options)
        cached_fallback.run(CachedInputs(*tensors), options, out, lse)
    return out, lse


@outside_graphs
def _check_lengths_and_pages(inputs: CachedInputs, options: Options) -> None:
    """The library reports a bad one as it runs the call on the CPU, without any head."""
    q, k_cache, v_cache, k, v = (
        None if x is None else torch.empty(x[:, :0].shape, device="cpu")
        for x in (*inputs[:3], inputs.k, inputs.v)
    )
    lengths, table, offsets = (
        None if x is None else x.cpu()
        for x in (inputs.cache_lengths, inputs.page_table, inputs.query_offsets)
    )
    tensors = (q, k_cache, v_cache, lengths, k, v, table, offsets, *[None] * len(_TENSOR_OPTIONS))
    (_READING if k is None else _APPENDING).run(tensors, options)


def _cast(tensors: Tensors, _: torch.dtype) -> Tensors:
    """A cache cannot be cast, so its type stands for autocast's."""
    q, k_cache, v_cache, lengths, k, v, *others = tensors
    q, k, v = (autocast(each, k_cache.dtype) for each in (q, k, v))
    others = [autocast_unless_float32(each, k_cache.dtype) for each in others]
    return q, k_cache, v_cache, lengths, k, v, *others


_READING, _APPENDING = (
    Operation(name, _layouts, formula=_formula, cast=_cast, label=_NAME)
    for name in (_NAME, f"{_NAME}_appending")
)
