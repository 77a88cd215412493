"""The product of an expanded V:N:M matrix and a CSR one, which leaves dropped elements out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attentile._masked import join_products, signs_of, split_factor
from attentile._native.opaque import opaque
from attentile._native.passes import is_transformed


def kept_product(
    multiply: Callable[[Tensor, Tensor], Tensor], expanded: Tensor, kept: Tensor, values: Tensor
) -> Tensor:
    """`multiply(expanded, values)`, which takes a dense matrix and the CSR one's values.

    The values meet the zeros of `expanded` in the result, and the result's gradient meets them in
    that of the values. Each is split on its way in, and its products are joined on the way out.
    """
    finite, lost, signs = _split(values)
    counts = multiply(kept.to(lost.dtype), lost), multiply(signs_of(expanded.detach()), signs)
    whole = None
    if expanded.requires_grad or (not torch.compiler.is_compiling() and is_transformed([expanded])):
        # Where its gradient is not finite, that needs the values and the result's gradient whole.
        expanded, again = _fork(expanded)
        whole = multiply(again, values.detach())
    out: Tensor = _join(multiply(expanded, finite), *counts, whole)
    return out


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, _: Any) -> None:
        ctx.has_last = inputs[-1] is not None

    @classmethod
    def jvp(cls, _: Any, *tangents: Tensor) -> Any:
        return cls.apply(*tangents)  # type: ignore[no-untyped-call]


class _Split(_Linear):
    @staticmethod
    def forward(values: Tensor) -> tuple[Tensor, ...]:
        return split_factor(values)

    @staticmethod
    def backward(_: Any, *products: Tensor) -> Any:
        return _join(*products, None)


class _Join(_Linear):
    @staticmethod
    def forward(finite: Tensor, lost: Tensor, signs: Tensor, whole: Tensor | None) -> Tensor:
        return join_products(finite, lost, signs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_split(grad), grad if ctx.has_last else None


class _Fork(_Linear):
    @staticmethod
    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.clone(), x.clone()

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        of_finite, of_whole = gradients
        return of_finite.where(of_whole.isfinite(), of_whole)


_split = opaque(_Split, "split_factor(Tensor values) -> (Tensor, Tensor, Tensor)")
_join = opaque(
    _Join, "join_products(Tensor finite, Tensor lost, Tensor signs, Tensor? whole) -> Tensor"
)
_fork = opaque(_Fork, "fork(Tensor x) -> (Tensor, Tensor)")
