"""Runs a conversion (one operand) or a product (two) with its derivative."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import needs_gradient, outside_graphs, refuse_tangents
from attentile._explain import current_report, explain_fallback
from attentile._layout import dense
from attentile._native import operation
from attentile._native.operation import Backward, Derivative, Operation
from attentile._native.operator import Operator, Options, Tensors
from attentile.sparse import _csr_fallback
from attentile.sparse._csr_matrix import Matrix, arguments_of, operands_of, result_shape
from attentile.sparse._memory import require_memory


class _Operators:
    """A sparse result's size depends on the data, so no compiler sees a call that gives one."""

    def __init__(self, name: str, label: str) -> None:
        self.count = Operator(f"{name}_count")
        self.sparse = Operator(f"{name}_sparse")
        self.backward = Backward(name, label)
        self.dense = Operation(
            name,
            lambda tensors, options: [dense(result_shape(tensors, options), tensors[0].dtype)],
            formula=lambda *call: _csr_fallback.to_dense(_checked_operands(*call)),
            derivative=Derivative(lambda tensors, *_: (*tensors, None, None), self.gradients),
            label=label,
        )

    def gradients(self, saved: Tensors, options: Options, needed: Any, given: Any) -> list[Any]:
        """`saved` has the operands' tensors, and then the result's offsets and columns."""
        if given[0] is None:
            return [None] * len(needed)
        shape = result_shape(saved[:-2], options)
        return self.backward.gradients((*saved, given[0]), (*options, shape), needed)


# By the number of operands.
_OPERATORS = {1: _Operators("csr_convert", "BatchedCSR"), 2: _Operators("csr_bmm", "sparse.bmm")}


def to_dense(*operands: Matrix) -> Tensor:
    out: Tensor = _OPERATORS[len(operands)].dense(*arguments_of(operands))
    return out


@outside_graphs
def to_sparse(*operands: Matrix, transpose: bool = False, unique: bool = False) -> Matrix:
    """`unique` promises a sparse operand with no duplicate or slack, which spares the wait."""
    operators = _OPERATORS[len(operands)]
    tensors, options = arguments_of(operands, transpose)
    shape, report = result_shape(tensors, options), current_report()
    elsewhere = operation.kernel_device(tensors[0]) is None
    if elsewhere or report is not None:
        operators.dense.check(tensors)
    if elsewhere and _counts_first(tensors):
        operators.count.validate(tensors, options)
    elif elsewhere:
        operators.sparse.validate((*tensors, None), (*options, None))
    if report is not None:
        return _explain(operators, tensors, options, report, elsewhere)
    if elsewhere:
        return _csr_fallback.to_sparse(_checked_operands(tensors, options), shape, transpose)
    refuse_tangents(operators.dense.label, tensors)
    trains = torch.is_grad_enabled() and needs_gradient(tensors)
    run: Any = _SparseResult.apply if trains else _run_sparse
    values, row_offsets, columns = run(*tensors, (operators, options, unique))
    return Matrix(values, row_offsets, columns, shape)


def _counts_first(tensors: Tensors) -> bool:
    return len(tensors) > 3 or tensors[2] is None


def _run_sparse(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, (operators, options, unique) = arguments
    if _counts_first(tensors):
        row_offsets, entries = operators.count.run(tensors, options)
        require_memory(operators.dense.label, entries, tensors[0])
        values, _, columns, _ = operators.sparse.run((*tensors, row_offsets), (*options, entries))
        return values, row_offsets, columns
    values, row_offsets, columns, entries = operators.sparse.run(
        (*tensors, None), (*options, None if unique else 0)
    )
    if not unique:
        values.resize_(entries)
        columns.resize_(entries)
    return values, row_offsets, columns


class _SparseResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        results = _run_sparse(*arguments)
        ctx.operators, ctx.options, _ = arguments[-1]
        ctx.save_for_backward(*arguments[:-1], *results[1:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad
        return tuple(ctx.operators.gradients(ctx.saved_tensors, ctx.options, needed, given))


def _explain(
    operators: _Operators, tensors: Tensors, options: Options, report: list[str], elsewhere: bool
) -> Matrix:
    """Adds to the report, and returns a matrix of zeros."""
    like, shape = tensors[0], result_shape(tensors, options)
    offsets = like.new_zeros(math.prod(shape[:-1]) + 1, dtype=torch.int64)
    values, columns = like.new_zeros(0), like.new_zeros(0, dtype=torch.int32)
    needed = [torch.is_grad_enabled() and needs_gradient([each]) for each in tensors]
    if elsewhere:
        report.append(explain_fallback(operators.dense.label, like))
    elif _counts_first(tensors):
        report.append(operators.count.explain(tensors, options))
        text = operators.sparse.explain((*tensors, offsets), (*options, 0))
        report.append(text + "note: nothing was counted, so the result is taken as empty")
    else:
        report.append(operators.sparse.explain((*tensors, None), (*options, 0)))
    if not elsewhere:
        with torch.no_grad():
            operators.gradients((*tensors, offsets, columns), options, needed, [values])
    return Matrix(values.requires_grad_(any(needed)).clone(), offsets, columns, shape)


def _checked_operands(tensors: Tensors, options: Options) -> Sequence[Matrix]:
    """For PyTorch's operators. The library reports a bad index as it sorts a copy on the CPU."""
    operands = operands_of(tensors, options)
    for values, offsets, columns, shape in [] if torch.compiler.is_compiling() else operands:
        if columns is not None:
            indices = (None if offsets is None else offsets.cpu(), columns.cpu())
            copy = (torch.zeros(values.shape, device="cpu"), *indices, None)
            _OPERATORS[1].sparse.run(copy, (shape, False, None))
    return operands
