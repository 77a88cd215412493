"""The three products as operations: their results, autocast and derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import autocast
from attentile._layout import Spec, batch_and_heads, dense, dense_like
from attentile._native.operation import Backward, Derivative, Operation
from attentile._native.operator import Layouts, Options, Settle, Tensors
from attentile._products import axes, blas, fallback


def _scores_layout(tensors: Tensors, _: Options) -> list[Spec]:
    q, k = tensors
    return [dense([*batch_and_heads(q, k), *q.shape[-2:-1], *k.shape[-2:-1]], q.dtype)]


def _triangular_layout(tensors: Tensors, options: Options) -> list[Spec]:
    (p, v), (transpose,) = tensors, options
    rows = p.shape[-1:] if transpose else p.shape[-2:-1]
    return [dense_like(v, [*batch_and_heads(p, v), *rows, *v.shape[-1:]])]


def _batched_layout(tensors: Tensors, options: Options) -> list[Spec]:
    x, y = tensors
    roles = axes.both_roles(x.dim(), y.dim(), options[0])
    return [
        dense(x.shape if roles is None else axes.result_shape(x.shape, y.shape, *roles), x.dtype)
    ]


def _product(
    name: str, layout: Layouts, formula: Callable[..., Tensor], settle: Settle | None = None
) -> Operation:
    backward = Backward(name, settle=settle)

    def gradients(saved: Tensors, options: Options, needed: Any, given: Any) -> Sequence[Any]:
        return backward.gradients((*saved, *given), options, needed)

    return Operation(
        name,
        layout,
        formula=lambda tensors, options: formula(*tensors, *options),
        cast=lambda tensors, dtype: [autocast(each, dtype) for each in tensors],
        derivative=Derivative(lambda tensors, *_: tensors, gradients),
        settle=settle,
    )


def _into(product: Operation) -> Operation:
    """The same product with `out` as a third tensor. It has no derivative, nor any autocast."""

    def formula(tensors: Tensors, options: Options) -> None:
        copy_into(tensors[2], product.formula(tensors[:2], options), product, options)

    return Operation(f"{product.name}_out", lambda *_: [], formula=formula, label=product.name)


def copy_into(out: Tensor, result: Tensor, product: Operation, options: Options) -> None:
    """What writing to `out` directly would do, in operators that autograd can follow."""
    if product is SCORES:
        _, causal, _, fill = options
        if causal and fill is None:
            result = torch.where(fallback.above_diagonal(out), out, result)
    out.copy_(result)


def _settle_blas(tensors: Tensors, options: Options) -> Options:
    return options[0], blas.suits(tensors[0]), *options[2:]


SCORES = _product("attention_scores", _scores_layout, fallback.scores)
SCORES_INTO = _into(SCORES)
TRIANGULAR = _product("triangular_matmul", _triangular_layout, fallback.triangular)
TRIANGULAR_INTO = _into(TRIANGULAR)
# Its options are the list of axes, and a place for whether BLAS may run.
BATCHED = _product("batched_matmul", _batched_layout, fallback.batched, _settle_blas)
