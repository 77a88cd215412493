"""The path of a call whose result is a CSR matrix."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attentile._arguments import needs_gradient, outside_graphs
from attentile._errors import UnsupportedError
from attentile._explain import current_report, explain_fallback
from attentile._native import operation
from attentile._native.derivative import Derivative
from attentile._native.mapping import Axes
from attentile._native.operator import Operator, Options, Tensors
from attentile._native.passes import Call, in_forward_mode, is_transformed
from attentile._native.steps import is_functionalizing
from attentile.sparse._csr_mapping import RESULT, fold_csr
from attentile.sparse._csr_matrix import Matrix
from attentile.sparse._memory import require_memory


@dataclass
class SparseOperation:
    """As Operation, but no compiler sees its calls, since the result's size depends on the data.

    Attributes:
        count: gives the row offsets and the number of entries. None if the operand bounds that.
        fill: takes those as its last tensor and option, and first returns values and columns.
        formula: gives the values, offsets and columns in PyTorch's own operators.
        derivative: sees two more options: `unique`, and how many items `vmap` has joined.
        axes_of: as an Operation's.
        matrices: names the operands whose shapes are the first options.
    """

    label: str
    count: Operator | None
    fill: Operator
    formula: Callable[[Any, Any], Sequence[Any]]
    derivative: Derivative
    axes_of: Callable[[Tensors], Axes]
    matrices: Sequence[str] = ()

    def __post_init__(self) -> None:
        """The rest of what the passes ask of an operation."""
        self.tensor_names = self.fill.tensor_names[:-1]
        self.result_names: Sequence[str] = RESULT
        self.written, self.visible, self.layouts = frozenset[str](), 1, None
        self.fold: Any = functools.partial(fold_csr, matrices=self.matrices, counts=True)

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
            results = self._run_kernels(tensors, (*options, unique, 1))
        return Matrix(results[0], results[1], results[2], shape)

    def _run_kernels(self, tensors: Tensors, options: Options) -> Sequence[Any]:
        if in_forward_mode() or is_transformed(tensors):
            try:
                return Call(self, options).results(tensors)
            except RuntimeError as error:
                if not is_functionalizing(error):
                    raise
        if torch.is_grad_enabled() and needs_gradient(tensors):
            return _Differentiable.apply(*tensors, (self, options))  # type: ignore[no-any-return,no-untyped-call]
        return self.compute(tensors, options)

    def compute(self, tensors: Tensors, given: Options) -> Sequence[Any]:
        *options, unique, items = given
        if self.count is not None:
            row_offsets, entries = self.count.run(tensors, options)
            require_memory(self.label, entries, tensors[0])
            values, columns = self.fill.run((*tensors, row_offsets), (*options, entries))[:2]
        else:
            values, columns, row_offsets, entries = self.fill.run(
                (*tensors, None), (*options, None if unique else 0)
            )
            if not unique:
                values.resize_(entries)
                columns.resize_(entries)
        if items > 1 and len(row_offsets) > 1:
            counts = sorted(set(row_offsets[:: (len(row_offsets) - 1) // items].diff().tolist()))
            if len(counts) > 1:
                raise UnsupportedError(
                    f"{self.label}: the items of vmap have from {counts[0]} to {counts[-1]} "
                    "entries, and it needs as many in each; use a batch axis instead"
                )
        return values, row_offsets, columns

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
                saved = (*tensors, offsets, columns)
                self.derivative.gradients(saved, (*options, False, 1), needed, [values])
        return values.requires_grad_(any(needed)).clone(), offsets, columns


def save_pattern(tensors: Tensors, _: Options, results: Tensors) -> Tensors:
    return *tensors, *results[1:]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        tensors, (sparse, options) = arguments[:-1], arguments[-1]
        results = sparse.compute(tensors, options)
        ctx.call = sparse, options
        ctx.save_for_backward(*tensors, *results[1:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        return operation.gradients_of(ctx, given[0])
