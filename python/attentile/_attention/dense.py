"""attentile.attention."""

from typing import Any

from torch import Tensor

from attentile._arguments import check_tensors, real
from attentile._attention import plain
from attentile._attention.arguments import DROPOUT_P, as_int32, draw_seed, read_options
from attentile._attention.operations import DENSE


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
    batch_invariant: bool = False,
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
        query_offset: an integer, or an integer `[B]` tensor. The default, `S - L`, aligns the last
            query with the last key; 0 aligns the first with the first.
        key_ranges: integers that broadcast to `[..., Hq, L, 2]`; a query keeps `lo <= j < hi`.
        mask: bool, broadcasts to `[..., Hq, L, S]`; True keeps.
        bias: added to the logits; broadcasts to `[..., Hq, L, S]`; q's type or float32.
        alibi_slopes: `[Hq]` or `[B, Hq]`; subtracts `slope * abs(p - j)`.
        softcap: caps the scaled product, before the bias, as `softcap * tanh(s / softcap)`.
        sinks: `[Hq]`; one more logit in each row's denominator, with no value.
        dropout_p: the chance that a weight is dropped; seeded from PyTorch's generator.
        deterministic: whether gradients have the same bits on every run. None follows
            `torch.use_deterministic_algorithms`.
        batch_invariant: gives each sequence's results the same bits alone and in any batch.
        return_lse: also return the natural log of each denominator, `[..., Hq, L]`.
        return_weights: also return the weights after dropout, `[..., Hq, L, S]`.

    Returns:
        `out`, `[..., Hq, L, Dv]` in q's memory order; or a tuple of it, then `lse` and `weights`
        as asked for. All three carry gradients.
    """
    if key_ranges is not None:
        key_ranges = as_int32("attention", "key_ranges", key_ranges, k)
    if (
        bias is alibi_slopes is sinks is None
        and window is None
        and query_offset is None
        and softcap is None
        and deterministic is None
        and type(dropout_p) is float
        and not (dropout_p or return_lse or return_weights or batch_invariant)
    ):
        scale = None if scale is None else real("attention", "scale", scale)
        return plain.attend(q, k, v, key_ranges, mask, scale, 1 if causal else 0)
    offsets, options = read_options(
        "attention",
        scale,
        causal,
        window,
        query_offset,
        softcap,
        dropout_p,
        deterministic,
        return_lse,
        return_weights,
        batch_invariant,
    )
    if offsets is not None:
        offsets = as_int32("attention", "query_offset", offsets, k)
    if bias is not None:  # a CausalBias would pass for a tensor
        check_tensors("attention", ["bias"], [bias], required=0)
    seed = draw_seed(q) if options[DROPOUT_P] else None
    results = DENSE((q, k, v, bias, sinks, offsets, key_ranges, mask, alibi_slopes, seed), options)
    if not (return_lse or return_weights):
        return results[0]
    out, lse, weights = results[:3]
    if return_lse:
        return (out, lse, weights) if return_weights else (out, lse)
    return out, weights
