"""Runs the calls on V:N:M matrices with their derivatives, which are calls of the same kinds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._layout import Spec, broadcast_shape, dense
from attentile._native.derivative import Derivative, no_curvature, product_rule
from attentile._native.operation import Operation
from attentile._native.operator import Options, Tensors
from attentile._storage import check_storage
from attentile.sparse import _vnm_fallback as fallback
from attentile.sparse._vnm_matrix import Form, Matrix, matrices_of

_DENSE = Matrix(None)  # a result that has no pattern
_AXES = {
    f"{matrix}{part}": "...ij"
    for matrix in ("a", "b", "out")
    for part in ("", "_positions", "_columns")
}


def prune(x: Tensor, form: Form) -> Matrix:
    values, positions, columns = _PRUNE([x], [[*form]])
    return Matrix(values, positions, columns, form)


def convert(source: Matrix, target: Matrix = _DENSE) -> Tensor:
    values: Tensor = _CONVERT([*source[:3], *target[1:3]], [[*source.form], [*target.form]])
    return values


def multiply(a: Matrix, b: Matrix, out: Matrix = _DENSE) -> Tensor:
    values: Tensor = _PRODUCT([*a[:3], *b[:3], *out[1:3]], [[*a.form], [*b.form], [*out.form]])
    return values


def _prune_layouts(tensors: Tensors, forms: Options) -> list[Spec]:
    *batch, rows, _ = tensors[0].shape
    form = Form(*forms[0])
    gathered = form.length(4)
    return [
        dense([*batch, rows, form.length(2)], tensors[0].dtype),
        dense([*batch, rows, (gathered + 31) // 32], torch.int32),
        dense([*batch, (rows + form.v - 1) // form.v, gathered], torch.int32),
    ]


def _result_layout(tensors: Tensors, forms: Options) -> list[Spec]:
    *inputs, result = matrices_of(tensors, forms)
    batch = broadcast_shape(*[each.shape[:-2] for each in tensors if each is not None])
    if result.positions is not None:
        size = [result.positions.shape[-2], result.form.length(2)]
    else:
        size = [inputs[0].size[0], inputs[-1].size[1]]
    return [dense([*batch, *size], tensors[0].dtype)]


def _prune_gradients(saved: Tensors, forms: Options, _: Any, given: Any) -> list[Any]:
    return [convert(Matrix(given[0], saved[0], saved[1], Form(*forms[0])))]


def _prune_tangents(saved: Tensors, forms: Options, moved: Any) -> list[Any]:
    return [convert(Matrix(moved[0]), Matrix(None, saved[0], saved[1], Form(*forms[0])))]


def _convert_gradients(saved: Tensors, forms: Options, _: Any, given: Any) -> list[Any]:
    source, target = matrices_of([None, *saved], forms)
    return [convert(target._replace(values=given[0]), source)]


def _product_gradients(saved: Tensors, forms: Options, needed: Any, given: Any) -> list[Any]:
    a, b, out = matrices_of(saved, forms)
    out, batch = out._replace(values=given[0]), given[0].shape[:-2]
    grad_a = _summed_product(out, b.flipped, a, batch) if needed[0] else None
    grad_b = _summed_product(a.flipped, out, b, batch) if needed[3] else None
    return [grad_a, None, None, grad_b]


def _summed_product(left: Matrix, right: Matrix, like: Matrix, batch: Sequence[int]) -> Tensor:
    """`left @ right` in the form of `like`, summed over the axes of `batch` that it broadcasts on.

    The terms of that sum are never stored in float16, where one may overflow and the sum not.
    """
    own = like.values
    sizes = [*[1] * (len(batch) + 2 - own.dim()), *own.shape[:-2]]
    axes = [axis for axis, size in enumerate(batch) if sizes[axis] != size]
    if axes:  # PyTorch may then copy the factors first
        check_storage("bmm backward", ("a factor",) * 2, (left.values, right.values))
    if axes and left.positions is None and right.positions is None:
        # One long product, which also needs no matrix for each item.
        left = Matrix(_stacked(left.flipped, len(batch), axes).mT)
        right = Matrix(_stacked(right, len(batch), axes))
    elif axes and own.dtype == torch.float16:
        left, right = (Matrix(each.values.float(), *each[1:]) for each in (left, right))
    total: Tensor = multiply(left, right, like).sum_to_size(own.shape).to(own.dtype)
    return total


def _stacked(dense: Matrix, batch_axes: int, axes: Sequence[int]) -> Tensor:
    """The items along `axes` one below the other, which leaves those axes with size 1."""
    x: Tensor = dense.values.mT if dense.form.transposed else dense.values
    x = x[(None,) * (batch_axes + 2 - x.dim())]
    sizes = [1 if axis in axes else x.shape[axis] for axis in range(batch_axes)]
    first = batch_axes - len(axes)
    x = x.movedim(tuple(axes), tuple(range(first, batch_axes))).flatten(first, -2)
    return x.view(*sizes, *x.shape[-2:])


# The derivative of a conversion needs only the pattern.
_PRUNE = Operation(
    "vnm_prune",
    _prune_layouts,
    formula=fallback.prune,
    derivative=Derivative(
        lambda _, __, results: results[1:], _prune_gradients, _prune_tangents, no_curvature
    ),
    axes=dict.fromkeys(("x", "values", "positions", "columns"), "...ij"),
)
_CONVERT = Operation(
    "vnm_convert",
    _result_layout,
    formula=fallback.convert_or_multiply,
    derivative=Derivative(lambda tensors, *_: tensors[1:], _convert_gradients, terms=product_rule),
    axes=_AXES,
)
_PRODUCT = Operation(
    "vnm_product",
    _result_layout,
    formula=fallback.convert_or_multiply,
    derivative=Derivative(lambda tensors, *_: tensors, _product_gradients, terms=product_rule),
    axes=_AXES,
)
