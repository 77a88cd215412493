"""Softmax attention on jagged nested tensors."""

from typing import Any

import torch
from torch import Tensor

from attentile._attention import arguments
from attentile._errors import ArgumentError
from attentile._jagged import check_alike, jagged_axis, nested_like
from attentile._native.operator import Options, Tensors

_NAME = "attention"


def attend(packed: Any, dense: Any, tensors: Tensors, given: Options) -> tuple[Any, ...]:
    """Gives out, lse and weights, as the operation `dense` does."""
    inputs, options = arguments.Inputs(*tensors), arguments.Options(*given)
    q, k, v = tensors[:3]
    check_alike(_NAME, "kv", (k, v))
    check_alike(_NAME, "q", (q,))
    axis = jagged_axis(q)
    if any(x.dim() != q.dim() or jagged_axis(x) != axis for x in (k, v)):
        raise ArgumentError(
            f"{_NAME}: q, k and v have the shapes {[list(x.shape) for x in (q, k, v)]}; "
            "expected the same axis to be jagged in each"
        )
    if axis < q.dim() - 2:  # a batch axis, or the heads
        values = [x.values() if getattr(x, "is_nested", False) else x for x in tensors]
        check_alike(_NAME, "qk", (q, k))
        wanted = True, options.return_lse, options.return_weights
        found = zip(dense(values, given), wanted, strict=False)
        return tuple([nested_like(q, x, axis) if each else None for x, each in found])
    if axis != q.dim() - 2 or q.dim() > 4:
        raise ArgumentError(
            f"{_NAME}: q is jagged with shape {list(q.shape)}; "
            "expected [batch, heads, jagged tokens, features]"
        )
    for name in ("mask", "bias", "key_ranges"):
        if getattr(inputs, name) is not None:
            raise ArgumentError(f"{_NAME}: {name} is given; jagged tensors take none")
    if options.return_weights:
        raise ArgumentError(f"{_NAME}: return_weights is given; jagged tensors have no weights")

    gaps = q.lengths() is not None or k.lengths() is not None
    inputs = inputs._replace(q=_tokens(q), k=_tokens(k), v=_tokens(v))
    if gaps:
        inputs = inputs._replace(
            query_offsets=for_gaps_too(inputs.query_offsets, 1),
            alibi_slopes=for_gaps_too(inputs.alibi_slopes, 2),
        )
    offsets = [with_gaps(x.offsets(), x.lengths()) if gaps else x.offsets() for x in (q, k)]
    key_offsets = None if offsets[1] is offsets[0] else offsets[1]
    out, lse = packed((*inputs, offsets[0], key_offsets), (*given, 0, 0))[:2]
    out = nested_like(q, out.transpose(0, 1) if q.dim() == 4 else out.squeeze(1), axis)
    if not options.return_lse:
        return out, None, None
    return out, nested_like(q, lse if q.dim() == 4 else lse[0], axis), None


def _tokens(x: Any) -> Tensor:
    """`[tokens, heads, features]`. A gap is cleared, or what it holds would reach its gradient."""
    values: Tensor = x.values().transpose(0, 1) if x.dim() == 4 else x.values()[:, None]
    if x.lengths() is None:
        return values
    token = torch.arange(values.shape[0], device=values.device)
    part = torch.searchsorted(with_gaps(x.offsets(), x.lengths()), token, right=True)
    return values.where((part % 2 == 1)[:, None, None], 0)


def with_gaps(offsets: Tensor, lengths: Tensor | None) -> Tensor:
    """Offsets in which the gap between two sequences is a sequence too."""
    ends = offsets[1:] if lengths is None else offsets[:-1] + lengths
    return torch.stack([offsets[:-1], ends.to(offsets.dtype)], dim=1).flatten()


def for_gaps_too(x: Tensor | None, rank: int) -> Tensor | None:
    """A tensor of that rank has an entry for each sequence."""
    if x is None or x.dim() < rank or x.shape[0] == 1:
        return x
    return x.repeat_interleave(2, dim=0)[:-1]
