"""An operand of the V:N:M operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Form(NamedTuple):
    """How a matrix is cut. A dense one uses only `transposed`."""

    width: int = 0
    v: int = 1
    m: int = 4
    transposed: int = 0

    def length(self, per_group: int) -> int:
        """How many values (2 a group) or gathered columns (4) a row has."""
        return self.width // self.m * per_group + min(self.width % self.m, per_group)


class Matrix(NamedTuple):
    """attentile_vnm_matrix. A result that is yet to be computed has no values."""

    values: Any
    positions: Any = None
    columns: Any = None
    form: Form = Form()

    @property
    def flipped(self) -> "Matrix":
        width, v, m, transposed = self.form
        return Matrix(self.values, self.positions, self.columns, Form(width, v, m, 1 - transposed))

    @property
    def size(self) -> list[int]:
        """Its rows and columns, as a call sees them."""
        if self.positions is None:
            stored = list(self.values.shape[-2:])
        else:
            stored = [self.positions.shape[-2], self.form.width]
        return stored[::-1] if self.form.transposed else stored


def matrices_of(tensors: Sequence[Any], forms: Sequence[Sequence[int]]) -> list[Matrix]:
    """`tensors` has three for each input, and then the result's positions and columns."""
    padded = [*tensors[:-2], None, *tensors[-2:]]
    parts = zip(padded[0::3], padded[1::3], padded[2::3], forms, strict=True)
    return [
        Matrix(values, positions, columns, Form(*form))
        for values, positions, columns, form in parts
    ]
