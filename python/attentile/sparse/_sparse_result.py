"""The path of a call whose result is a CSR matrix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attentile._arguments import needs_gradient, outside_graphs, refuse_tangents
from attentile._explain import current_report, explain_fallback
from attentile._native import operation
from attentile._native.operator import Operator, Options, Tensors
from attentile.sparse._csr_matrix import Matrix
from attentile.sparse._memory import require_memory


@dataclass
class SparseOperation:
    """As Operation, but no compiler sees its calls, since the result's size depends on the data.

    Attributes:
        count: gives the row offsets and the number of entries. None if the operand bounds that.
        fill: takes those as its last tensor and option, and first returns values and columns.
        formula: gives the values, offsets and columns in PyTorch's own operators.
        gradients: as a Derivative's, given the operands and then the result's offsets and columns.
    """

    label: str
    count: Operator | None
    fill: Operator
    formula: Callable[[Any, Any], Sequence[Any]]
    gradients: Callable[[Any, Any, Sequence[bool], Any], Sequence[Any]]

    @outside_graphs
    def run(
        self, tensors: Tensors, options: Options, shape: tuple[int, ...], unique: bool = False
    ) -> Matrix:
        """`unique` promises a sparse operand with no duplicate or slack, which spares the wait."""
        elsewhere = operation.kernel_device(tensors[0]) is None
        if elsewhere and self.count is not None:
            self.count.validate(tensors, options)
        elif elsewhere:
            self.fill.validate((*tensors, None), (*options, None))
        if (report := current_report()) is not None:
            results = self._explain(tensors, options, shape, report, elsewhere)
        elif elsewhere:
            results = self.formula(tensors, options)
        else:
            refuse_tangents(self.label, tensors)
            trains = torch.is_grad_enabled() and needs_gradient(tensors)
            run: Any = _Differentiable.apply if trains else _run_kernels
            results = run(*tensors, (self, options, unique))
        return Matrix(results[0], results[1], results[2], shape)

    def _explain(
        self,
        tensors: Tensors,
        options: Options,
        shape: Sequence[int],
        report: list[str],
        elsewhere: bool,
    ) -> Sequence[Any]:
        """Adds both passes to the report, and returns a matrix of zeros."""
        like = tensors[0]
        offsets = like.new_zeros(math.prod(shape[:-1]) + 1, dtype=torch.int64)
        values, columns = like.new_zeros(0), like.new_zeros(0, dtype=torch.int32)
        needed = [torch.is_grad_enabled() and needs_gradient([each]) for each in tensors]
        if elsewhere:
            report.append(explain_fallback(self.label, like))
        elif self.count is not None:
            report.append(self.count.explain(tensors, options))
            text = self.fill.explain((*tensors, offsets), (*options, 0))
            report.append(text + "note: nothing was counted, so the result is taken as empty")
        else:
            report.append(self.fill.explain((*tensors, None), (*options, 0)))
        if any(needed) and not elsewhere:
            with torch.no_grad():
                self.gradients((*tensors, offsets, columns), options, needed, [values])
        return values.requires_grad_(any(needed)).clone(), offsets, columns


def _run_kernels(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, (sparse, options, unique) = arguments
    if sparse.count is not None:
        row_offsets, entries = sparse.count.run(tensors, options)
        require_memory(sparse.label, entries, tensors[0])
        values, columns = sparse.fill.run((*tensors, row_offsets), (*options, entries))[:2]
        return values, row_offsets, columns
    values, columns, row_offsets, entries = sparse.fill.run(
        (*tensors, None), (*options, None if unique else 0)
    )
    if not unique:
        values.resize_(entries)
        columns.resize_(entries)
    return values, row_offsets, columns


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        results = _run_kernels(*arguments)
        sparse, options, _ = arguments[-1]
        ctx.call = sparse.gradients, 1, options
        ctx.save_for_backward(*arguments[:-1], *results[1:])
        ctx.set_materialize_grads(False)
        return results

    backward = staticmethod(operation.gradients_of)
