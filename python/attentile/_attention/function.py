"""attentile.attention."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attentile._arguments import check_tensors, integer, real
from attentile._attention.call import run
from attentile._attention.entries import KEY_AXES, Forward, Inputs, Options, forward
from attentile._errors import ArgumentTypeError
from attentile._native.shortcut import Shortcut

_NAME = "attention"
_shortcut = Shortcut(forward, KEY_AXES)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_offset: int | Tensor | None = None,
    key_ranges: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
    return_lse: bool = False,
    return_weights: bool = False,
) -> Any:
    """Fused softmax attention. All options combine; a row that sees no key gives zeros.

    Query i sits at position `p = i + query_offset`, and j numbers the keys.

    Args:
        q: `[..., Hq, L, D]`, with any strides. Batch axes of size 1 broadcast.
        k: `[..., Hk, S, D]`. Query head h uses head `h // (Hq / Hk)`.
        v: `[..., Hv, S, Dv]`, likewise.
        scale: multiplies q.k; the default is `1 / sqrt(D)`.
        causal: keeps `j <= p`.
        window: `(left, right)` keeps `p - left <= j <= p + right`; None is unbounded.
        query_offset: an integer, or an int32 `[B]` tensor. The default, `S - L`, aligns the last
            query with the last key; 0 aligns the first with the first.
        key_ranges: int32, broadcasts to `[..., Hq, L, 2]`; each query keeps `lo <= j < hi`.
        mask: bool, broadcasts to `[..., Hq, L, S]`; True keeps.
        bias: added to the logits; broadcasts to `[..., Hq, L, S]`; q's type or float32.
        alibi_slopes: `[Hq]` or `[B, Hq]`; subtracts `slope * abs(p - j)`.
        softcap: caps the scaled product, before the bias, as `softcap * tanh(s / softcap)`.
        sinks: `[Hq]`; one more logit in each row's denominator, with no value.
        dropout_p: the chance that a weight is dropped; seeded from PyTorch's generator.
        deterministic: whether gradients have the same bits on every run. None follows
            `torch.use_deterministic_algorithms`.
        return_lse: also return the natural log of each denominator, `[..., Hq, L]`.
        return_weights: also return the weights after dropout, `[..., Hq, L, S]`.

    Returns:
        `out`, `[..., Hq, L, Dv]` in q's memory order; or a tuple of it, then `lse` and `weights`
        as asked for. All three carry gradients.
    """
    offsets = None
    if query_offset is not None and isinstance(query_offset, Tensor):
        offsets, query_offset = query_offset, None
    given = (
        scale,
        causal,
        window,
        query_offset,
        softcap,
        dropout_p,
        deterministic,
        return_lse,
        return_weights,
    )
    tensors = (q, k, v, bias, sinks, offsets, key_ranges, mask, alibi_slopes, None)
    results: Sequence[Any] | None = _shortcut.run(given, tensors)
    if results is None:
        _, options = read_options(_NAME, *given)
        check_tensors(_NAME, Inputs._fields, tensors, required=3)
        results = run(Inputs(*tensors), options)
        if not (options.dropout_p or options.return_weights):
            _shortcut.learn(given, tensors, Forward(options, False))

    if not (return_lse or return_weights):
        return results[0]
    out, lse, weights = results[:3]
    if return_lse:
        return (out, lse, weights) if return_weights else (out, lse)
    return out, weights


def read_options(
    operation: str,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_offset: int | Tensor | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
    return_lse: bool = False,
    return_weights: bool = False,
) -> tuple[Tensor | None, Options]:
    """The query offset if it is a tensor, and all the options that are not."""
    offsets = None
    if isinstance(query_offset, Tensor):
        offsets, query_offset = query_offset, None
    left, right = (None, None) if window is None else _window(operation, window)
    return offsets, Options(
        None if scale is None else real(operation, "scale", scale),
        real(operation, "dropout_p", dropout_p),
        bool(causal),
        None if query_offset is None else integer(operation, "query_offset", query_offset),
        left,
        right,
        0.0 if softcap is None else real(operation, "softcap", softcap),
        None if deterministic is None else bool(deterministic),
        bool(return_lse),
        bool(return_weights),
    )


def _window(operation: str, window: object) -> list[int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ArgumentTypeError(f"{operation}: window is {window!r}; expected a pair (left, right)")
    return [
        None if side is None else integer(operation, "a side of window", side) for side in window
    ]
