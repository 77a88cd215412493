"""The product of an expanded V:N:M matrix and a CSR one, which leaves dropped elements out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attentile._masked import join_products, signs_of, split_factor
from attentile._native.passes import is_transformed


def kept_product(
    multiply: Callable[[Tensor, Tensor], Tensor], expanded: Tensor, kept: Tensor, values: Tensor
) -> Tensor:
    """`multiply(expanded, values)`, which takes a dense matrix and the CSR one's values.

    The values meet the zeros of `expanded` in the result, and the result's gradient meets them in
    that of the values. Each is split on its way in, and its products are joined on the way out.
    """
    finite, lost, signs = _apply(_Split, values)
    counts = multiply(kept.to(lost.dtype), lost), multiply(signs_of(expanded.detach()), signs)
    whole = None
    if expanded.requires_grad or (not torch.compiler.is_compiling() and is_transformed([expanded])):
        # Where its gradient is not finite, that needs the values and the result's gradient whole.
        expanded, again = _apply(_Fork, expanded)
        whole = multiply(again, values.detach())
    out: Tensor = _apply(_Join, multiply(expanded, finite), *counts, whole)
    return out


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, _: Any) -> None:
        ctx.has_last = inputs[-1] is not None


class _Split(_Linear):
    @staticmethod
    def forward(values: Tensor) -> tuple[Tensor, ...]:
        return split_factor(values)

    @staticmethod
    def backward(_: Any, *products: Tensor) -> Any:
        return _apply(_Join, *products, None)


class _Join(_Linear):
    # torch.compile counts the parameters to see whether one is a context, so there is no `*`.
    @staticmethod
    def forward(finite: Tensor, lost: Tensor, signs: Tensor, whole: Tensor | None) -> Tensor:
        return join_products(finite, lost, signs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_apply(_Split, grad), grad if ctx.has_last else None


class _Fork(_Linear):
    @staticmethod
    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.clone(), x.clone()

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        of_finite, of_whole = gradients
        return of_finite.where(of_whole.isfinite(), of_whole)


def _with_tangents(function: Any) -> Any:
    def jvp(_: Any, *tangents: Tensor) -> Any:
        return _apply(function, *tangents)

    return type(function.__name__, (function,), {"jvp": staticmethod(jvp)})


_WITH_TANGENTS = {each: _with_tangents(each) for each in (_Split, _Join, _Fork)}


def _apply(function: Any, *inputs: Tensor | None) -> Any:
    """torch.compile takes no Function that has a `jvp`."""
    return (function if torch.compiler.is_compiling() else _WITH_TANGENTS[function]).apply(*inputs)
