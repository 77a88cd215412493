"""attentile.attention_with_cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import autocast, autocast_type, check_tensors
from attentile._attention.entries import Options
from attentile._attention.fallback import applies as falls_back
from attentile._attention.function import read_options
from attentile._cache import entries, fallback
from attentile._cache.entries import Inputs
from attentile._dispatch import needs_dispatcher, refuse_tangents, without_derivative
from attentile._errors import ArgumentError, ArgumentTypeError
from attentile._explain import current_report
from attentile._native.shortcut import Shortcut

_NAME = "attention_with_cache"
_TENSOR_OPTIONS = ("key_ranges", "mask", "bias", "alibi_slopes", "sinks")
_NO_TENSOR_OPTIONS = (None,) * (1 + len(_TENSOR_OPTIONS))
_OTHER_OPTIONS = (
    *("scale", "window", "query_offset", "softcap"),
    *("dropout_p", "deterministic", "return_lse", "return_weights"),
)
_shortcut = Shortcut(entries.forward, entries.KEY_AXES)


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
    given: tuple[Any, ...] = (causal,)
    others: tuple[Any, ...] = _NO_TENSOR_OPTIONS
    if options:
        is_tensor = isinstance(options.get("query_offset"), Tensor)
        offsets = options.pop("query_offset") if is_tensor else None
        others = (offsets, *[options.pop(name, None) for name in _TENSOR_OPTIONS])
        given = (causal, *options.items())
    tensors: tuple[Any, ...] = (q, k_cache, v_cache, cache_lengths, k, v, page_table, *others)

    results: Sequence[Any] | None = _shortcut.run(given, tensors)
    if results is None:
        checked = _read_options(causal, options)
        check_tensors(_NAME, Inputs._fields, tensors, entries.REQUIRED)
        results = _run(Inputs(*tensors), checked)
        _shortcut.learn(given, tensors, checked)
    elif k is not None:
        torch._C._increment_version((k_cache, v_cache))
    return (results[0], results[1]) if options.get("return_lse") else results[0]


def _read_options(causal: bool, given: dict[str, Any]) -> Options:
    for name in given:
        if name not in _OTHER_OPTIONS:
            raise ArgumentTypeError(f"{_NAME}: there is no option {name}")
    _, options = read_options(_NAME, causal=causal, **given)
    if options.dropout_p != 0:
        raise ArgumentError(
            f"{_NAME}: dropout_p is {options.dropout_p}; expected 0, as nothing is trained here"
        )
    if options.return_weights:
        raise ArgumentError(f"{_NAME}: return_weights is given; only attention returns weights")
    return options


def _run(inputs: Inputs, options: Options) -> Sequence[Any]:
    if autocast_type(inputs.q) is not None:
        inputs = _autocast(inputs)
    elsewhere = falls_back(inputs.q)
    if elsewhere and not torch.compiler.is_compiling():
        entries.forward.validate(inputs, options)
    report = current_report()
    if report is not None:
        report.append(
            f"{_NAME}: runs on PyTorch's own operators, because attentile has no kernel for "
            f"{inputs.q.dtype} on {inputs.q.device.type}"
            if elsewhere
            else entries.forward.explain(inputs, options)
        )
        specs = entries.forward.result_specs(inputs, options)
        return [None if spec is None else spec.empty(inputs.q).zero_() for spec in specs]

    refuse_tangents(_NAME, inputs)
    results: Sequence[Any]
    with torch.no_grad():
        if elsewhere:
            results = fallback.run(inputs, options)
        elif not needs_dispatcher(inputs):
            results = entries.forward(inputs, options)
        elif inputs.k is None:
            results = entries.reading_operator(*inputs, *options)
        else:
            results = entries.appending_operator(*inputs, *options)
    if inputs.k is not None and not torch.compiler.is_compiling():
        # So that autograd notices if it has saved a cache for some other backward pass.
        torch._C._increment_version((inputs.k_cache, inputs.v_cache))
    sources = [each for each in inputs if each is not None and each.requires_grad]
    if sources and torch.is_grad_enabled():
        return [
            without_derivative(_NAME, each, sources) for each in results[: 1 + options.return_lse]
        ]
    return results


def _autocast(inputs: Inputs) -> Inputs:
    """A cache cannot be cast, so its type stands for autocast's."""
    dtype = inputs.k_cache.dtype

    def cast(tensor: Tensor | None, keeps_float32: bool = False) -> Any:
        if tensor is None or (keeps_float32 and tensor.dtype == torch.float32):
            return tensor
        return autocast(tensor, dtype)

    return inputs._replace(
        q=cast(inputs.q),
        k=cast(inputs.k),
        v=cast(inputs.v),
        bias=cast(inputs.bias, True),
        alibi_slopes=cast(inputs.alibi_slopes, True),
        sinks=cast(inputs.sinks, True),
    )
