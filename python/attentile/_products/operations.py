"""The three products as operations: their results, autocast and derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import autocast
from attentile._errors import ArgumentError, UnsupportedError
from attentile._layout import Spec, batch_and_heads, dense, dense_like
from attentile._native.derivative import Derivative, Term, Terms, product_rule
from attentile._native.mapping import Fold, IntoBatch, MappedCall
from attentile._native.operation import Backward, Operation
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
    name: str,
    layout: Layouts,
    formula: Callable[..., Tensor],
    terms: Terms = product_rule,
    settle: Settle | None = None,
    **mapping: Any,
) -> Operation:
    backward = Backward(name, settle=settle)

    def gradients(saved: Tensors, options: Options, needed: Any, given: Any) -> Sequence[Any]:
        return backward.gradients((*saved, *given), options, needed)

    return Operation(
        name,
        layout,
        formula=lambda tensors, options: formula(*tensors, *options),
        cast=lambda tensors, dtype: [autocast(each, dtype) for each in tensors],
        derivative=Derivative(lambda tensors, *_: tensors, gradients, terms=terms),
        settle=settle,
        **mapping,
    )


class _Into(Operation):
    """The same product with `out` as a third tensor. It has no derivative, nor any autocast."""

    def __init__(self, product: Operation) -> None:
        def formula(tensors: Tensors, options: Options) -> None:
            copy_into(tensors[2], product.formula(tensors[:2], options), product, options)

        super().__init__(f"{product.name}_out", lambda *_: [], formula=formula, label=product.name)
        self._product = product

    def transformed(self, tensors: Tensors, options: Options) -> Sequence[Any]:
        check_out(self._product, tensors, options)
        (result,) = self._product.transformed(tensors[:2], options)
        copy_into(tensors[2], result, self._product, options)
        return ()


def check_out(product: Operation, tensors: Tensors, options: Options) -> None:
    """A copy into `out` would take any type, and any shape that the result broadcasts to."""
    out, (layout,) = tensors[2], product.layouts(tensors[:2], options)
    if list(out.shape) != list(layout.shape) or out.dtype != layout.dtype:
        raise ArgumentError(f"{product.name}: out does not have the result's shape and type")


def copy_into(out: Tensor, result: Tensor, product: Operation, options: Options) -> None:
    """What writing to `out` directly would do, in operators that autograd can follow."""
    if product is SCORES:
        _, causal, _, fill = options
        if causal and fill is None:
            result = torch.where(fallback.above_diagonal(out), out, result)
    out.copy_(result)


def _settle_blas(tensors: Tensors, options: Options) -> Options:
    return options[0], options[1] and blas.suits(tensors[0]), *options[2:]


def _scores_terms(tensors: Tensors, options: Options, moved: Tensors) -> list[Term]:
    scale, causal, feature_map, _ = options
    if feature_map:
        raise UnsupportedError(
            "attention_scores: second derivatives and forward-mode ones are not supported "
            "with a feature_map"
        )
    return product_rule(tensors, (scale, causal, feature_map, 0.0), moved)


def _fold_batched(call: MappedCall) -> Fold | None:
    ranks, given = (len(call.shapes["x"]), len(call.shapes["y"])), call.options[0]
    roles = axes.both_roles(*ranks, given)
    if roles is None or not IntoBatch.takes(call):
        return None
    fold = IntoBatch(call._replace(forward=False))  # which gives both factors the new axis
    if given is not None:
        listed = [each.contracted - rank for each, rank in zip(roles, ranks, strict=True)]
        if len(given) > 2:
            of_x, of_y = ([0, *(axis + 1 for axis in each.batching)] for each in roles)
            listed += [len(of_x), *of_x, *of_y]
        fold.options = (listed, *call.options[1:])
    return fold


_BY_HEADS = dict.fromkeys(("q", "k", "p", "v", "out"), "...Hld")
SCORES = _product(
    "attention_scores", _scores_layout, fallback.scores, _scores_terms, axes=_BY_HEADS
)
SCORES_INTO = _Into(SCORES)
TRIANGULAR = _product("triangular_matmul", _triangular_layout, fallback.triangular, axes=_BY_HEADS)
TRIANGULAR_INTO = _Into(TRIANGULAR)
# Its options are the list of axes, and whether BLAS may run where it suits.
BATCHED = _product(
    "batched_matmul",
    _batched_layout,
    fallback.batched,
    settle=_settle_blas,
    axes=dict.fromkeys(("x", "y", "out"), "...ij"),
    fold=_fold_batched,
    splits=lambda options: options[0] is None or len(options[0]) == 2,
)
