"""Attention with no option but a scale, a diagonal and hidden keys, at the least cost to the host.

PyTorch takes about 0.15 us to pass each argument to an operator, and attention has twenty. So the
commonest call has overloads with few. Whatever they do not finish is left to the full operator.
"""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import needs_gradient
from attentile._attention.operations import DENSE
from attentile._attention.pytorch_layout import in_pytorchs_layout
from attentile._native.operation import FAILURES, backward_pass, is_tracing, ordinary_device
from attentile._native.operator import Options, Tensors, short_overload
from attentile._storage import check_storage

# A `diagonal` is 0 if the call is not causal, and 1 if the last query sits at the last key. These
# two stand for PyTorch's function with and without `is_causal`.
TOP_LEFT, NOT_CAUSAL = 2, 3

_forward = short_overload("attention.plain")
_forward_hiding = short_overload("attention.plain_hiding")
_forward_saving = short_overload("attention.plain_saving")
_backward = short_overload("attention_backward.plain")
_with_cache = short_overload("attention_with_cache.plain")

_is_autocast_enabled = torch.is_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ranges_or_bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    diagonal: int,
) -> Tensor:
    """In place of PyTorch's function it takes a bias that needs no gradient, and no key ranges."""
    try:
        device = ordinary_device(q)
        if device is not None and (
            not _is_autocast_enabled(device) or _needs_no_cast(device, q, k, v, ranges_or_bias)
        ):
            if not (_is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)):
                if ranges_or_bias is mask is None:
                    return _forward(q, k, v, scale, diagonal)  # type: ignore[no-any-return]
                return _forward_hiding(q, k, v, ranges_or_bias, mask, scale, diagonal)  # type: ignore[no-any-return]
            if not is_tracing():
                return _apply(q, k, v, (ranges_or_bias, mask, scale, diagonal))  # type: ignore[no-any-return]
    except FAILURES:
        pass
    tensors, options = _in_full(q, k, v, ranges_or_bias, mask, scale, diagonal)
    if diagonal >= TOP_LEFT:
        return as_pytorch(tensors, options)
    return DENSE(tensors, options)[0]  # type: ignore[no-any-return]


def as_pytorch(tensors: Tensors, options: Options, fused: bool = True) -> Tensor:
    """The full operator in place of PyTorch's function."""
    q, k, v, bias, mask = tensors[0], tensors[1], tensors[2], tensors[3], tensors[7]
    if mask is not None and _is_grad_enabled() and _is_plain_training(mask, q, k, v):
        check_storage("attention", ("mask",), (mask,))
        tensors = (*tensors[:7], _own_copy(mask), *tensors[8:])
    out = DENSE(tensors, options)[0]
    return in_pytorchs_layout(out, q, k, v, bias if mask is None else mask, fused)


def _is_plain_training(mask: Tensor, *qkv: Tensor) -> bool:
    return type(mask) is Tensor and not torch.compiler.is_compiling() and needs_gradient(qkv)


def _own_copy(mask: Tensor) -> Tensor:
    """PyTorch saves a copy of a bool mask, so its callers may change theirs."""
    if 0 not in (strides := mask.stride()):
        return mask.clone()
    return mask[tuple([slice(None if each else 1) for each in strides])].clone().expand(mask.shape)


def _needs_no_cast(device: str, q: Tensor, k: Tensor, v: Tensor, other: Tensor | None) -> bool:
    dtype = torch.get_autocast_dtype(device)
    return q.dtype is k.dtype is v.dtype is dtype and (other is None or other.dtype is dtype)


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
    q, k, v, other, mask, scale, diagonal = arguments
    bias, key_ranges = (other, None) if diagonal >= TOP_LEFT else (None, other)
    causal, offset = diagonal in (1, TOP_LEFT), 0 if diagonal == TOP_LEFT else None
    return (
        (q, k, v, bias, None, None, key_ranges, mask, None, None),
        (scale, 0.0, causal, offset, None, None, 0.0, None, False, False, False),
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, others: Any) -> Any:
        out, row_stats = _forward_saving(q, k, v, *others)
        if (mask := others[1]) is not None and others[3] >= TOP_LEFT:
            mask = _own_copy(mask)
        ctx.save_for_backward(q, k, v, others[0], mask, out, row_stats)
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
