"""The three products as operations: their results, autocast and derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import autocast
from attentile._layout import Spec, batch_and_heads, dense, dense_like
from attentile._native.operation import Backward, Derivative, Operation
from attentile._native.operator import LIBRARY, Layouts, Options, Tensors, as_tuple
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
    roles = axes.both_roles(x.dim(), y.dim(), axes.Dims(*options[:3]))
    return [
        dense(x.shape if roles is None else axes.result_shape(x.shape, y.shape, *roles), x.dtype)
    ]


def _product(
    name: str,
    layout: Layouts,
    formula: Callable[..., Tensor],
    backward: Backward,
    backward_options: Callable[[Tensor, Options], Options] = lambda _, options: options,
) -> Operation:
    def gradients(saved: Tensors, options: Options, needed: Any, given: Any) -> Sequence[Any]:
        if given[0] is None:
            return [None] * len(needed)
        return backward.gradients((*saved, *given), backward_options(saved[0], options), needed)

    return Operation(
        name,
        layout,
        formula=lambda tensors, options: formula(*tensors, *options),
        cast=lambda tensors, dtype: [autocast(each, dtype) for each in tensors],
        derivative=Derivative(lambda tensors, *_: tensors, gradients),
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


def with_blas(x: Any, dims: Options) -> Options:
    """A batched product's options. A compiler cannot read the settings that BLAS depends on."""
    return *dims[:3], torch.compiler.is_compiling() or (isinstance(x, Tensor) and blas.suits(x))


def _ask_blas_when_it_runs(operation: Operation) -> None:
    """Puts a kernel in Python before the default overload's, as settings change after tracing."""

    def run(*arguments: Any) -> Any:
        tensors, options = operation.split(arguments)
        results = operation.run(tensors, (*options[:3], blas.suits(tensors[0]), *options[4:]))
        return operation.as_returned(
            [tensors[0].new_empty(0) if x is None else x for x in as_tuple(results)]
        )

    for backend in ("CPU", "CUDA"):
        LIBRARY.impl(operation.name, run, backend)


SCORES = _product("attention_scores", _scores_layout, fallback.scores, Backward("attention_scores"))
SCORES_INTO = _into(SCORES)
TRIANGULAR = _product(
    "triangular_matmul", _triangular_layout, fallback.triangular, Backward("triangular_matmul")
)
TRIANGULAR_INTO = _into(TRIANGULAR)
_BATCHED_BACKWARD = Backward("batched_matmul")
BATCHED = _product(
    "batched_matmul", _batched_layout, fallback.batched, _BATCHED_BACKWARD, with_blas
)
_ask_blas_when_it_runs(BATCHED)
_ask_blas_when_it_runs(_BATCHED_BACKWARD)
