"""Runs a conversion (one operand) or a product (two) with its derivative."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._layout import dense
from attentile._native import operation
from attentile._native.no_derivative import refuse_backward
from attentile._native.operation import Backward, Derivative, Operation
from attentile._native.operator import Operator, Options, Tensors
from attentile.sparse import _csr_fallback
from attentile.sparse._csr_matrix import Matrix, arguments_of, operands_of, result_shape
from attentile.sparse._sparse_result import SparseOperation


class _Operations:
    def __init__(self, name: str, label: str) -> None:
        self.backward = Backward(name, label)
        self.dense = Operation(
            name,
            lambda tensors, options: [dense(result_shape(tensors, options), tensors[0].dtype)],
            formula=lambda *call: _csr_fallback.to_dense(_checked_operands(*call)),
            derivative=Derivative(lambda tensors, *_: (*tensors, None, None), self._gradients),
            label=label,
        )
        count, fill = Operator(f"{name}_count"), Operator(f"{name}_sparse")
        refuse_backward(fill, label)
        self.sparse = SparseOperation(label, count, fill, _sparse_formula, self._gradients)

    def _gradients(self, saved: Tensors, options: Options, needed: Any, given: Any) -> list[Any]:
        shape = result_shape(saved[:-2], options)
        return self.backward.gradients((*saved, given[0]), (*options, shape), needed)


def to_dense(*operands: Matrix) -> Tensor:
    out: Tensor = _OPERATIONS[len(operands)].dense(*arguments_of(operands))
    return out


def to_sparse(*operands: Matrix, transpose: bool = False, unique: bool = False) -> Matrix:
    operations, (tensors, options) = _OPERATIONS[len(operands)], arguments_of(operands, transpose)
    if operation.ordinary_device(tensors[0]) is None:
        operations.dense.check(tensors)
    sparse = _SORT if len(operands) == 1 and not operands[0].is_dense else operations.sparse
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


# By the number of operands.
_OPERATIONS = {1: _Operations("csr_convert", "BatchedCSR"), 2: _Operations("csr_bmm", "sparse.bmm")}
# Converting a sparse matrix never adds an entry, so it needs no count.
_SORT = dataclasses.replace(_OPERATIONS[1].sparse, count=None)
