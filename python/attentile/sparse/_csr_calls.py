"""Runs a conversion (one operand) or a product (two) with its derivative."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._layout import dense
from attentile._native import operation
from attentile._native.derivative import Derivative, no_curvature, product_rule
from attentile._native.no_derivative import refuse_backward
from attentile._native.operation import Backward, Operation
from attentile._native.operator import Operator, Options, Tensors
from attentile.sparse import _csr_fallback
from attentile.sparse._csr_mapping import csr_axes, fold_csr
from attentile.sparse._csr_matrix import Matrix, arguments_of, operands_of, result_shape
from attentile.sparse._sparse_result import SparseOperation, save_pattern


class _Operations:
    def __init__(self, name: str, label: str, matrices: Sequence[str]) -> None:
        self.backward = Backward(name, label)
        self.dense = Operation(
            name,
            lambda tensors, options: [dense(result_shape(tensors, options), tensors[0].dtype)],
            formula=lambda *call: _csr_fallback.to_dense(_checked_operands(*call)),
            derivative=Derivative(
                lambda tensors, *_: (*tensors, None, None), self._gradients, terms=product_rule
            ),
            axes=csr_axes,
            fold=functools.partial(fold_csr, matrices=matrices, counts=False),
            splits=lambda _: False,
            label=label,
        )
        count, fill = Operator(f"{name}_count"), Operator(f"{name}_sparse")
        refuse_backward(fill, label)
        # Where the operands are sparse, their values have no say in the result's pattern.
        derivative = Derivative(save_pattern, self._gradients, terms=product_rule)
        self.sparse = SparseOperation(
            label, count, fill, _sparse_formula, derivative, csr_axes, matrices
        )

    def _gradients(self, saved: Tensors, options: Options, needed: Any, given: Any) -> list[Any]:
        shape = result_shape(saved[:-2], options[:2])
        return self.backward.gradients((*saved, given[0]), (*options[:2], shape), needed)


def to_dense(*operands: Matrix) -> Tensor:
    out: Tensor = _OPERATIONS[len(operands)].dense(*arguments_of(operands))
    return out


def to_sparse(*operands: Matrix, transpose: bool = False, unique: bool = False) -> Matrix:
    operations, (tensors, options) = _OPERATIONS[len(operands)], arguments_of(operands, transpose)
    if operation.ordinary_device(tensors[0]) is None:
        operations.dense.check(tensors)
    sparse = operations.sparse if operands[1:] else _FROM_DENSE if operands[0].is_dense else _SORT
    return sparse.run(tensors, options, result_shape(tensors, options), unique)


def _sparse_formula(tensors: Tensors, options: Options) -> Matrix:
    operands, shape = _checked_operands(tensors, options), result_shape(tensors, options)
    return _csr_fallback.to_sparse(operands, shape, transpose=len(operands) == 1 and options[1])


def _checked_operands(tensors: Tensors, options: Options) -> Sequence[Matrix]:
    """For PyTorch's operators. The library reports a bad index as it sorts a copy on the CPU."""
    operands = operands_of(tensors, options)
    for values, offsets, columns, shape in [] if torch.compiler.is_compiling() else operands:
        if columns is not None:
            indices = (None if offsets is None else offsets.cpu(), columns.cpu())
            copy = (torch.zeros(values.shape, device="cpu"), *indices, None)
            _SORT.fill.run(copy, (shape, False, None))
    return operands


def _kept_tangents(saved: Tensors, options: Options, moved: Tensors) -> list[Any]:
    """The tangent's elements at the result's pattern, as the gradient of `to_dense` picks them."""
    (offsets, columns), shape = saved[-2:], options[0]
    tensors = (moved[0].new_zeros(columns.shape), offsets, columns, None, None, moved[0])
    return _CONVERT.backward.gradients(tensors, (shape, False, shape), [True])


_CONVERT = _Operations("csr_convert", "BatchedCSR", ["a"])
# By the number of operands.
_OPERATIONS = {1: _CONVERT, 2: _Operations("csr_bmm", "sparse.bmm", ["a", "b"])}
# Converting a sparse matrix never adds an entry, so it needs no count.
_SORT = dataclasses.replace(_CONVERT.sparse, count=None)
_FROM_DENSE = dataclasses.replace(
    _CONVERT.sparse,
    derivative=Derivative(
        save_pattern, _CONVERT.sparse.derivative.gradients, _kept_tangents, no_curvature
    ),
)
