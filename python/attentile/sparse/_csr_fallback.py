"""CSR matrices in PyTorch's own operators, for float64 on a GPU and for other kinds of device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attentile._masked import masked_product
from attentile.sparse._csr_entries import PASSES, Call, Matrix, tensors


def explain(operands: Sequence[Matrix], call: Call) -> str:
    _validate(operands, call)
    values = operands[0].values
    return (
        f"sparse: runs on PyTorch's own operators, because attentile has no kernel for "
        f"{values.dtype} on {values.device.type}\nmemory: every product is held"
    )


def run(operands: Sequence[Matrix], call: Call) -> Matrix:
    if not torch.compiler.is_compiling():
        _validate(operands, call)
        for each in operands:
            _check_indices(each)
    if len(operands) == 2 and not call.sparse_result:
        a, b = operands
        return Matrix(masked_product(_densified(a), _densified(b), _stored(a), _stored(b)))
    if not call.sparse_result:
        return Matrix(_densified(operands[0]))
    shape = call.result_shape
    places, values = _products(*operands, shape=shape) if operands[1:] else _entries(operands[0])
    if call.transpose:
        width, height = shape[-2:]  # the operand's
        item, row, column = places // (height * width), places // width % height, places % width
        places = (item * width + column) * height + row
    places, slots = places.unique(return_inverse=True)
    starts = torch.arange(math.prod(shape[:-1]) + 1, device=places.device) * shape[-1]
    sums = values.new_zeros(len(places)).index_add(0, slots, values)
    return Matrix(sums, torch.searchsorted(places, starts), (places % shape[-1]).int(), shape)


def _validate(operands: Sequence[Matrix], call: Call) -> None:
    call = call._replace(capacity=operands[0].values.numel())
    passes = PASSES[len(operands)]
    if call.sparse_result and (len(operands) == 2 or operands[0].is_dense):
        passes.count.validate(tensors(operands), call)
    else:
        passes.forward.validate([*tensors(operands), None], call)


def _check_indices(matrix: Matrix) -> None:
    """Converts a copy on the CPU, where the library reports what is wrong with it."""
    if matrix.columns is not None:
        offsets = None if matrix.row_offsets is None else matrix.row_offsets.cpu()
        copy = Matrix(torch.zeros(matrix.values.shape), offsets, matrix.columns.cpu())
        call = Call((matrix.shape,), sparse_result=True, capacity=matrix.values.numel())
        PASSES[1].forward([*tensors([copy]), None], call)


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
