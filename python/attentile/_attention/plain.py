"""Attention with no option but a scale, a diagonal and hidden keys, at the least cost to the host.

PyTorch takes about 0.15 us to pass each argument to an operator, and attention has twenty. So the
commonest call has overloads with few. Whatever they do not finish is left to the full operator.
"""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import needs_gradient
from attentile._attention.operations import DENSE
from attentile._native.operation import FAILURES, backward_pass, is_tracing, ordinary_device
from attentile._native.operator import Options, Tensors, short_overload

_forward = short_overload("attention.plain")
_forward_saving = short_overload("attention.plain_saving")
_backward = short_overload("attention_backward.plain")
_with_cache = short_overload("attention_with_cache.plain")

_is_autocast_enabled = torch.is_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_ranges: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    top_left: bool,
) -> Tensor:
    """With `top_left` the first query sits at the first key, and otherwise the last at the last."""
    diagonal = causal + (causal and top_left)
    try:
        device = ordinary_device(q)
        if device is not None and not _is_autocast_enabled(device):
            if not (_is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)):
                if key_ranges is mask is None:
                    return _forward(q, k, v, scale, diagonal)  # type: ignore[no-any-return]
            elif not is_tracing():
                return _apply(q, k, v, (key_ranges, mask, scale, diagonal))  # type: ignore[no-any-return]
    except FAILURES:
        pass
    out: Tensor = DENSE(*_in_full(q, k, v, key_ranges, mask, scale, diagonal))[0]
    return out


def try_with_cache(
    tensors: Tensors, scale: float | None, causal: bool, max_seqlen_q: int
) -> Tensor | None:
    """Takes the tensors up to cu_seqlens_q. Returns None if the full operator is needed."""
    try:
        device = ordinary_device(tensors[0])
        if device is None or _is_autocast_enabled(device):
            return None
        if _is_grad_enabled() and needs_gradient(tensors):
            return None
        return _with_cache(*tensors, scale, causal, max_seqlen_q)  # type: ignore[no-any-return]
    except FAILURES:
        return None


def _in_full(*arguments: Any) -> tuple[Tensors, Options]:
    """The full operator's tensors and options."""
    q, k, v, key_ranges, mask, scale, diagonal = arguments
    offset = 0 if diagonal == 2 else None
    return (
        (q, k, v, None, None, None, key_ranges, mask, None, None),
        (scale, 0.0, diagonal > 0, offset, None, None, 0.0, None, False, False, False),
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, others: Any) -> Any:
        out, row_stats = _forward_saving(q, k, v, *others)
        ctx.save_for_backward(q, k, v, others[0], others[1], out, row_stats)
        ctx.options = others[2:]
        return out

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        saved, (scale, diagonal), needed = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
        try:
            if not _is_grad_enabled() and ordinary_device(given[0]) is not None:
                deterministic = torch.are_deterministic_algorithms_enabled()
                wanted = needed[0] + 2 * needed[1] + 4 * needed[2]
                return *_backward(*saved, *given, scale, diagonal, deterministic, wanted), None
        except FAILURES:
            pass
        tensors, options = _in_full(*saved[:5], scale, diagonal)
        needed = (*needed[:3], *[False] * (len(tensors) - 3))
        saved, given = (*tensors, *saved[5:]), (*given, None, None)
        return backward_pass(DENSE, options, saved, needed, given)[:4]


_apply: Any = super(torch.autograd.Function, _Attention).apply  # as for any Operation
