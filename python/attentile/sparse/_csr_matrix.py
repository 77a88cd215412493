"""An operand of the CSR operators, and their arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attentile._layout import broadcast_shape


class Matrix(NamedTuple):
    """Dense if it has only values. COO if it has no offsets: `columns` is then [rank, entries]."""

    values: Tensor
    row_offsets: Tensor | None = None
    columns: Tensor | None = None
    sparse_shape: tuple[int, ...] = ()

    @property
    def is_dense(self) -> bool:
        return self.columns is None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape) if self.is_dense else self.sparse_shape


def arguments_of(operands: Sequence[Matrix], transpose: bool = False) -> tuple[Any, Any]:
    """The tensors and options of a conversion (one operand) or of a product (two)."""
    tensors = [part for each in operands for part in (each.values, each.row_offsets, each.columns)]
    return tensors, (operands[0].shape, operands[1].shape if len(operands) == 2 else transpose)


def operands_of(tensors: Sequence[Any], options: Sequence[Any]) -> list[Matrix]:
    return [
        Matrix(tensors[3 * i], tensors[3 * i + 1], tensors[3 * i + 2], tuple(options[i]))
        for i in range(len(tensors) // 3)
    ]


def result_shape(tensors: Sequence[Any], options: Sequence[Any]) -> tuple[int, ...]:
    """Operands that do not fit together are left for the library to report."""
    first, last = options if len(tensors) > 3 else (options[0], options[0])
    sides = (*first[-2:-1], *last[-1:])
    transposes = len(tensors) == 3 and options[1]
    return (*broadcast_shape(first[:-2], last[:-2]), *(sides[::-1] if transposes else sides))
