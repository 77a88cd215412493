"""CSR matrices in PyTorch's own operators, for float64 on a GPU and for other kinds of device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attentile._masked import masked_product
from attentile.sparse._csr_matrix import Matrix


def to_dense(operands: Sequence[Matrix]) -> Tensor:
    if len(operands) == 1:
        return _densified(operands[0])
    a, b = operands
    return masked_product(_densified(a), _densified(b), _stored(a), _stored(b))


def to_sparse(operands: Sequence[Matrix], shape: tuple[int, ...], transpose: bool) -> Matrix:
    places, values = _products(*operands, shape=shape) if operands[1:] else _entries(operands[0])
    if transpose:
        width, height = shape[-2:]  # the operand's
        item, row, column = places // (height * width), places // width % height, places % width
        places = (item * width + column) * height + row
    places, slots = places.unique(return_inverse=True)
    starts = torch.arange(math.prod(shape[:-1]) + 1, device=places.device) * shape[-1]
    sums = values.new_zeros(len(places)).index_add(0, slots, values)
    return Matrix(sums, torch.searchsorted(places, starts), (places % shape[-1]).int(), shape)


def _entries(matrix: Matrix) -> tuple[Tensor, Tensor]:
    """Each entry's place in the flattened dense matrix, and its value."""
    values, row_offsets, columns, shape = matrix
    if columns is None:
        places = values.flatten().nonzero().flatten()
        return places, values.flatten()[places]
    if row_offsets is None:
        places = columns[0].long()
        for indices, size in zip(columns[1:], shape[1:], strict=True):
            places = places * size + indices
        return places, values
    rows = torch.repeat_interleave(row_offsets.long().diff())
    return rows * shape[-1] + columns[: len(rows)], values[: len(rows)]


def _densified(matrix: Matrix) -> Tensor:
    if matrix.is_dense:
        return matrix.values
    places, values = _entries(matrix)
    return values.new_zeros(math.prod(matrix.shape)).index_add(0, places, values).view(matrix.shape)


def _stored(matrix: Matrix) -> Tensor | None:
    if matrix.is_dense:
        return None
    return _densified(matrix._replace(values=torch.ones_like(matrix.values))) != 0


def _products(a: Matrix, b: Matrix, *, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """As _entries, with one for every product."""
    assert a.columns is not None
    assert b.columns is not None

    def rows_of(matrix: Matrix) -> Tensor:
        """The matrix's row for each row that it has once it is broadcast."""
        rows = torch.arange(math.prod(matrix.shape[:-1]), device=matrix.values.device)
        return rows.view(matrix.shape[:-1]).expand(*shape[:-2], -1).flatten()

    def gather(matrix: Matrix, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For every entry of those rows: which of them it is in, and its own number."""
        assert matrix.row_offsets is not None
        offsets = matrix.row_offsets.long()
        lengths = offsets[rows + 1] - offsets[rows]
        owners = torch.repeat_interleave(lengths)
        shifts = offsets[rows] - (lengths.cumsum(0) - lengths)
        return owners, torch.arange(len(owners), device=rows.device) + shifts[owners]

    rows, left = gather(a, rows_of(a))
    owners, right = gather(b, rows_of(b)[rows // shape[-2] * b.shape[-2] + a.columns[left]])
    return rows[owners] * shape[-1] + b.columns[right], a.values[left[owners]] * b.values[right]
