"""Products that leave some terms out, in PyTorch's own operators.

A zero in place of a missing element would turn a NaN or an infinity in the other factor into NaN.
So that factor is made finite, and two more products count what each result lost by it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attentile._layout import wide_type
from attentile._native.opaque import opaque
from attentile._native.steps import total


def split_factor(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x made finite; ones where it was not; and the signs of its infinities."""
    wide = wide_type(x.dtype)
    finite = x.nan_to_num(nan=0.0, posinf=1.0, neginf=-1.0)
    # Not finite.to(wide): torch.compile loses the gradient of a result that it sees twice.
    return finite, (~x.isfinite()).to(wide), x.isinf().to(wide) * finite


def signs_of(x: Tensor) -> Tensor:
    """With 0 for NaN."""
    return x.nan_to_num(nan=0.0).sign().to(wide_type(x.dtype))


def join_products(finite: Tensor, lost: Tensor, signs: Tensor) -> Tensor:
    """The result from the products of split_factor's parts with a factor, its mask and its signs.

    Lost terms add up to an infinity if all are infinities of one sign, and otherwise to NaN.
    """
    lost_sum = torch.where(signs.abs() == lost, signs * math.inf, math.nan)
    return torch.where(lost == 0, finite, finite + lost_sum.to(finite.dtype))


def masked_product(
    a: Tensor,
    b: Tensor,
    a_mask: Tensor | None = None,
    b_mask: Tensor | None = None,
    out_mask: Tensor | None = None,
) -> Tensor:
    """`a @ b`, where only the elements that a mask marks exist, in the gradients too."""
    if a_mask is None and b_mask is None and out_mask is None:
        return a @ b
    out: Tensor = _masked_product(a, b, a_mask, b_mask, out_mask)
    return out


def _flipped(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.mT


class _MaskedProduct(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, _: Any) -> None:
        ctx.save_for_backward(*arguments)
        ctx.save_for_forward(*arguments)
        ctx.set_materialize_grads(False)

    @staticmethod
    def forward(a: Tensor, b: Tensor, a_mask: Any, b_mask: Any, out_mask: Any) -> Tensor:
        a = a if a_mask is None else a.where(a_mask, 0)
        b = b if b_mask is None else b.where(b_mask, 0)
        counts = []
        if a_mask is not None:
            b, lost, signs = split_factor(b)
            counts.append((a_mask.to(lost.dtype) @ lost, signs_of(a) @ signs))
        if b_mask is not None:
            a, lost, signs = split_factor(a)
            counts.append((lost @ b_mask.to(lost.dtype), signs @ signs_of(b)))
        out: Tensor = a @ b
        for each in counts:
            out = join_products(out, *each)
        return out if out_mask is None else out.where(out_mask, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        a, b, a_mask, b_mask, out_mask = ctx.saved_tensors
        grad_a = grad_b = None
        if grad is not None and ctx.needs_input_grad[0]:
            grad_a = masked_product(grad, b.mT, out_mask, _flipped(b_mask), a_mask)
            grad_a = grad_a.sum_to_size(a.shape)
        if grad is not None and ctx.needs_input_grad[1]:
            grad_b = masked_product(a.mT, grad, _flipped(a_mask), out_mask, b_mask)
            grad_b = grad_b.sum_to_size(b.shape)
        return grad_a, grad_b, None, None, None

    @staticmethod
    def jvp(ctx: Any, *moved: Any) -> Any:
        a, b, *masks = ctx.saved_tensors
        by_a = None if moved[0] is None else masked_product(moved[0], b, *masks)
        by_b = None if moved[1] is None else masked_product(a, moved[1], *masks)
        return total(1, [by_a], [by_b])[0]


_masked_product = opaque(
    _MaskedProduct,
    "masked_product(Tensor a, Tensor b, Tensor? a_mask, Tensor? b_mask, Tensor? out_mask)"
    " -> Tensor",
)
