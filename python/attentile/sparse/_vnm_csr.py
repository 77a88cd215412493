"""The product of an expanded V:N:M matrix and a CSR one, which leaves dropped elements out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attentile._masked import join_products, signs_of, split_factor


def kept_product(
    multiply: Callable[[Tensor, Tensor], Tensor], expanded: Tensor, kept: Tensor, values: Tensor
) -> Tensor:
    """`multiply(expanded, values)`, which takes a dense matrix and the CSR one's values.

    The values meet the zeros of `expanded` in the result, and the result's gradient meets them in
    that of the values. Each is split on its way in, and its products are joined on the way out.
    """
    finite, lost, signs = _Split.apply(values)  # type: ignore[no-untyped-call]
    constant = expanded.detach()
    products = [
        multiply(constant, finite),
        multiply(kept.to(lost.dtype), lost),
        multiply(signs_of(constant), signs),
    ]
    if expanded.requires_grad:  # its gradient needs the values and the result's gradient whole
        products.append(multiply(expanded, values.detach()))
    out: Tensor = _Join.apply(*products)  # type: ignore[no-untyped-call]
    return out


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, values: Tensor) -> tuple[Tensor, ...]:
        return split_factor(values)

    @staticmethod
    def backward(_: Any, *products: Tensor) -> Tensor:
        return join_products(*products)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *products: Tensor) -> Tensor:
        ctx.inputs = len(products)
        return join_products(*products[:3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return (*split_factor(grad), grad)[: ctx.inputs]
